"""The networks, the judges, and their folders on disk."""
