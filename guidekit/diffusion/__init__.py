"""Noise schedules, training objectives and the update rule."""
