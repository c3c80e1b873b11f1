"""Reading, labelling, tokenising and batching."""
