"""Rewrite given texts toward a target."""
