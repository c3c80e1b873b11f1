"""The hook points and the one sampling loop."""
