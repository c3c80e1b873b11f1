"""What plugins see of a run. The processes and the sampling loop are built on it."""
