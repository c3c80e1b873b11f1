"""Tokens that are replaced by masks (Sahoo et al., 2406.07524)."""

MASK = -1  # a mask in a state, whatever id the network has for it
