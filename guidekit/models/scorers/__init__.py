"""The language models and text encoders behind metrics."""
