"""Schedules, which shape the guidance over the steps."""
