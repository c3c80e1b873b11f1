"""What all masked models share, and guidekit's own."""
