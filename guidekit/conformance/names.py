"""The names of the checks. A check returns its fault in words, or None."""

from collections.abc import Callable

Checks = dict[str, Callable[[], str | None]]

SHAPES = "shapes, dtypes and devices"
FINITE = "finite values"
REPEATS = "the same result for the same seed"
INDEPENDENT = "rows are independent"
AT_REST = "no effect at weight 0"
UNCHANGED = "inputs are left unchanged"
PURE_EDITS = "an edit depends only on the state that it is given"
CLAIMS = "it claims no network of another kind"
BOTH_SIDES = "a place sees the text on both sides"
