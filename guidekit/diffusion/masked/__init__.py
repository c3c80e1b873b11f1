"""Tokens that are replaced by masks (Sahoo et al., 2406.07524)."""
