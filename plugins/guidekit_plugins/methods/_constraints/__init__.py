"""What the methods `regex` and `json` share.

A pattern or a schema becomes an expression, an automaton over characters, one over bytes, and one
over a model's tokens. `paths` draws a way through the last, and `constraint` holds the hooks.
"""
