"""An option's value: read from what a user gives, checked, and put into words."""

import math
import numbers
import os
import types
import typing
from typing import Any, Literal

from guidekit.support.errors import GuidekitError, listing

_UNIONS = (types.UnionType, typing.Union)
_IN_WORDS = {float: "a finite number", int: "a whole number", bool: "true or false", str: "text"}


def convert(value: Any, kind: Any) -> Any:
    """The value as the given type. Raises ValueError if it is none."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return None if value is None else convert(value, arguments[0])
    if origin is Literal:
        return _choice(value, arguments)
    if origin is tuple:
        return tuple(convert(item, arguments[0]) for item in _items(value))
    if kind is bool:
        return _choice(value, (False, True))
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind in (int, float):
        return _number(value, kind)
    raise ValueError(value)


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if str(choice).lower() == str(value).lower():
            return choice
    raise ValueError(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split("/") if value else []
    return list(value) if isinstance(value, list | tuple) else [value]


def _number(value: Any, kind: Any) -> Any:
    accepted = numbers.Integral if kind is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, str | accepted):
        raise ValueError(value)
    number = kind(value)
    if not math.isfinite(number):
        raise ValueError(value)
    return number


def check_bounds(value: Any, low: float | None, high: float | None) -> None:
    """Raises ValueError if the value, or one of its items, is out of bounds."""
    if value is None:
        return
    for item in value if isinstance(value, tuple) else [value]:
        too_low = low is not None and item < low
        too_high = high is not None and item > high
        if too_low or too_high:
            raise ValueError(item)


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return "/".join(map(as_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return repr(float(value)).removesuffix(".0") if isinstance(value, float) else str(value)


def as_typed(value: Any) -> str:
    """A value as it stands after `key=`, in quotes if it holds a comma."""
    text = as_text(value)
    if "," not in text:
        return text
    quote = "'" if '"' in text else '"'
    return quote + text + quote


def type_in_words(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return type_in_words(arguments[0])
    if origin is Literal:
        return "one of " + listing(arguments)
    if origin is tuple:
        return f"a list like a/b/c, each {type_in_words(arguments[0])}"
    if kind not in _IN_WORDS:
        raise GuidekitError(f"an option is a number, bool, str, Literal or tuple, not {kind}")
    return _IN_WORDS[kind]


def bounds_in_words(low: float | None, high: float | None) -> str:
    if low is not None and high is not None:
        return f" from {low:,} to {high:,}"
    if low is not None:
        return f" from {low:,} up"
    return "" if high is None else f" up to {high:,}"
