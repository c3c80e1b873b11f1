"""Where weights and their folders are, and how they are read and written."""
