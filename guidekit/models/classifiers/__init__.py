"""Classifiers of corrupted texts, for classifier guidance."""
