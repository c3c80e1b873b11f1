"""Find the cached row whose keys and values serve the most of a new row."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np


class Line(NamedTuple):
    """The tokens that a network reads in one row. Blocks begin at `offset`, modulo their size."""

    tokens: np.ndarray
    offset: int
    label: tuple[float, ...]
    edits: np.ndarray | int = 0  # at each position, a number for the edits of its hidden states

    @property
    def inputs(self) -> np.ndarray:
        """One number for each token with its edits."""
        return self.tokens + (self.edits << 32)

    @property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for equal lines. Sorted by it, the longest common prefix is a neighbour's."""
        return self.offset, self.label, self.inputs.tobytes()


def best_parents(
    cached: Sequence[Line], lines: Sequence[Line], block: int
) -> list[tuple[int, int]]:
    """For each line, a cached row and the number of its positions that hold for the line."""
    ranked = sorted(range(len(cached)), key=lambda row: cached[row].key)
    keys = [cached[row].key for row in ranked]
    parents = []
    for row, line in enumerate(lines):
        rank = bisect_left(keys, line.key)
        own_row = [row] if row < len(cached) else []  # it wins a tie, as it needs no copy
        choices = [*own_row, *ranked[max(rank - 1, 0) : rank + 1]]
        found = [(parent, _shared(cached[parent], line, block)) for parent in choices]
        parents.append(max(found, key=lambda pair: pair[1], default=(0, 0)))
    return parents


def _shared(old: Line, new: Line, block: int) -> int:
    """A position holds if its whole block, and all before it, is the same in both."""
    if (old.offset, old.label) != (new.offset, new.label):
        return 0
    both = min(len(old.tokens), len(new.tokens))
    differences = np.flatnonzero(old.inputs[:both] != new.inputs[:both])
    same = int(differences[0]) if len(differences) else both
    return max(0, same - (same - new.offset) % block)
