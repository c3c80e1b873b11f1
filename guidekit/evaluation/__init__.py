"""Measures, comparisons and their reports."""
