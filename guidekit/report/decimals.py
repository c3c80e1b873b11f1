"""How many decimals a measure is shown with."""

import math
from collections.abc import Iterable
from statistics import median

_FIGURES = 3
_MOST_DECIMALS = 10


def decimals_for(values: Iterable[float | None]) -> int:
    """One count for a whole column, which gives its typical value three figures."""
    sizes = [abs(value) for value in values if value]
    typical = median(sizes) if sizes else 1
    decimals = _FIGURES - 1 - math.floor(math.log10(typical))
    return min(max(decimals, 0), _MOST_DECIMALS)


def number(value: float, decimals: int, signed: bool = False) -> str:
    """What rounds to zero has no sign."""
    sign = "+" if signed and round(value, decimals) else ""
    return f"{value:{sign}z,.{decimals}f}"
