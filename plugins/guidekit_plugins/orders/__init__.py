"""Orders, which choose the masks that open next."""
