"""The conformance kit: what every plugin must do to be compared fairly with the others."""
