"""Metrics, which measure finished texts."""
