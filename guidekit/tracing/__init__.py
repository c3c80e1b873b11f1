"""Observers that show how texts form: in the terminal, as data, and as a page."""
