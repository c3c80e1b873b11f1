"""Pretrained Hugging Face networks as masked models, with or without an adapter."""
