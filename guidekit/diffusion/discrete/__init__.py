"""What the processes share whose states are tokens."""
