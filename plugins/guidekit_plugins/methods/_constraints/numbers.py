"""JSON numbers between two bounds, as expressions. They have no exponent."""

import math
from decimal import Decimal

from guidekit import GuidekitError
from guidekit_plugins.methods._constraints.expressions import (
    Expression,
    Filtered,
    chain,
    either,
    literal,
    without,
)
from guidekit_plugins.methods._constraints.patterns import fullmatch

LARGEST = 2**53  # up to here a whole number is the same as an int and as a float
_MARGIN = 1e-9  # kept from an exclusive bound, so that no text rounds onto it
_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"


def just_above(bound: float) -> float:
    return max(math.nextafter(bound, math.inf), bound + _MARGIN)


def between(low: float, high: float, *, whole: bool) -> Expression:
    """Both bounds are inclusive, and may be infinite."""
    if low > LARGEST or high < -LARGEST:
        raise GuidekitError(f"minimum and maximum leave no number within ±{LARGEST:,}")
    low = low if math.isinf(low) else max(low, -LARGEST)
    high = high if math.isinf(high) else min(high, LARGEST)

    sizes = fullmatch(_WHOLE if whole else _WHOLE + _FRACTION)
    positive = _within(sizes, low, high)
    negative = _within(Filtered(sizes, _above(0, or_equal=False)), -high, -low)
    return either(positive, chain(literal("-"), negative))


def _within(sizes: Expression, low: float, high: float) -> Expression:
    if high < 0:
        return either()
    if low > 0:
        sizes = Filtered(sizes, _above(low, or_equal=True))
    return sizes if math.isinf(high) else without(sizes, _above(high, or_equal=False))


def _above(bound: float, *, or_equal: bool) -> Expression:
    """Of the numbers with no sign, those above the bound. The first digit to differ decides."""
    whole, _, fraction = format(Decimal(repr(abs(bound))), "f").partition(".")
    fraction = fraction.rstrip("0")
    ways = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}"]
    ways += [f"{start}[0-9]{{{len(whole) - size}}}{_FRACTION}" for start, size in _higher(whole)]
    ways += [rf"{whole}\.{start}[0-9]*" for start, _ in _higher(fraction)]
    ways.append(rf"{whole}\.{fraction}0*[1-9][0-9]*")
    if or_equal:
        ways.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return fullmatch("|".join(ways))


def _higher(digits: str) -> list[tuple[str, int]]:
    """Patterns of the beginnings that are higher in their last digit, each with its size."""
    return [
        (f"{digits[:place]}[{int(digit) + 1}-9]", place + 1)
        for place, digit in enumerate(digits)
        if digit != "9"
    ]
