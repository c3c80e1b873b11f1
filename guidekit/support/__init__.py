"""Files, formats, devices, the terminal, errors, and work shared over processes."""
