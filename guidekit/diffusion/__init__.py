"""Diffusion processes: how a text is corrupted, and how the corruption is undone step by step."""
