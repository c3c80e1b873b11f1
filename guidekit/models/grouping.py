"""Share the rows of a pass out among calls of a masked network."""

from collections import defaultdict
from collections.abc import Hashable, Mapping


def copies(inputs: Mapping[int, Hashable]) -> dict[int, list[int]]:
    """For the first row with each input, all the rows that have it."""
    alike = defaultdict(list)
    for row, its_input in inputs.items():
        alike[its_input].append(row)
    return {rows[0]: rows for rows in alike.values()}


def calls(widths: Mapping[int, int], most_tokens: int, pads: bool) -> list[list[int]]:
    """The rows of each call, widest first. Without padding, a call has rows of one width."""
    waiting = sorted(widths, key=widths.__getitem__, reverse=True)
    groups = []
    while waiting:
        widest = widths[waiting[0]]
        fitting = waiting[: max(1, most_tokens // widest)]
        group = [row for row in fitting if pads or widths[row] == widest]
        groups.append(group)
        del waiting[: len(group)]
    return groups
