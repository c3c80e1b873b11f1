"""The conformance kit, for a plugin's own tests."""

from guidekit.conformance.kit import assert_conforms, check_plugin

__all__ = ["assert_conforms", "check_plugin"]
