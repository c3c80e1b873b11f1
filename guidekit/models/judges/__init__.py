"""Judges, which give a finished text a score for each label."""
