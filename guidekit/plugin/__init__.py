"""Plugins' base classes, their options, the registry, the scaffold and the conformance kit."""
