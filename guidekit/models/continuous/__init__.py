"""guidekit's own model of the continuous process."""
