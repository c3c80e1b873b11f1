"""Gaussian noise on token embeddings."""
