"""Families, which say how each kind of pretrained network is called."""
