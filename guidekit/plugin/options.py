"""Classes whose typed fields are options: parsing, validation and listings come from the fields."""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self, dataclass_transform

from guidekit.support.errors import GuidekitError, brief, listing

_KINDS = {float: "a finite number", int: "a whole number", bool: "true or false", str: "text"}


def option(default: Any, help: str, *, low: float | None = None, high: float | None = None) -> Any:
    """Declare an option: its default, or `...` for none; its help; and inclusive bounds."""
    default = dataclasses.MISSING if default is ... else default
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass_transform(kw_only_default=True, eq_default=False)
class Options:
    """Subclasses become dataclasses that check their fields, and accept them as text."""

    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False)

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                value = _convert(value, kinds[field.name])
                _check_bounds(value, field.metadata)
            except (ValueError, OverflowError):
                raise GuidekitError(
                    f"{field.name} must be {self.describe()[field.name]['type']}, "
                    f"not {brief(value)}"
                ) from None
            setattr(self, field.name, value)
        self.validate()

    def validate(self) -> None:
        """Raise `GuidekitError` for options that do not go together."""

    @classmethod
    def create(cls, values: Mapping[str, Any], where: str) -> Self:
        """Build from a user's values. Errors begin with `where`."""
        known = cls.describe()
        try:
            if unknown := [key for key in values if key not in known]:
                raise GuidekitError(f"no option {brief(unknown[0])}; options: {listing(known)}")
            for key, about in known.items():
                if "default" not in about and key not in values:
                    raise GuidekitError(
                        f"the option {key} is needed: {about['help'] or about['type']}"
                    )
            return cls(**values)
        except GuidekitError as error:
            raise GuidekitError(f"{where}: {error}") from None

    @classmethod
    def describe(cls) -> dict[str, dict[str, Any]]:
        """Each option's type in words, its help text and its default."""
        described, kinds = {}, typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            kind = _words(kinds[field.name]) + _bounds_in_words(field.metadata)
            described[field.name] = {"type": kind, "help": field.metadata.get("help", "")}
            if field.default is not dataclasses.MISSING:
                described[field.name]["default"] = field.default
        return described

    def values(self) -> dict[str, Any]:
        """The options by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def as_text(value: Any) -> str:
    """An option's value as it is typed on the command line."""
    if isinstance(value, tuple):
        return "/".join(map(as_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(value, arguments[0])
    if origin is Literal:
        return arguments[[str(choice).lower() for choice in arguments].index(str(value).lower())]
    if origin is tuple:
        if isinstance(value, str):
            value = value.split("/") if value else ()
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, arguments[0]) for item in items)
    if kind is bool:
        return bool(["false", "true"].index(str(value).lower()))
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    number = numbers.Integral if kind is int else numbers.Real
    numeric = kind in (int, float) and isinstance(value, str | number)
    if numeric and not isinstance(value, bool) and math.isfinite(converted := kind(value)):
        return converted
    raise ValueError(value)


def _check_bounds(value: Any, bounds: Mapping[str, Any]) -> None:
    low, high = bounds.get("low"), bounds.get("high")
    for item in value if isinstance(value, tuple) else () if value is None else (value,):
        if (low is not None and item < low) or (high is not None and item > high):
            raise ValueError(item)


def _words(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _words(arguments[0])
    if origin is Literal:
        return "one of " + listing(arguments)
    if origin is tuple:
        return f"a list like a/b/c, each {_words(arguments[0])}"
    if kind not in _KINDS:
        raise GuidekitError(f"an option is a number, bool, str, Literal or tuple, not {kind}")
    return _KINDS[kind]


def _bounds_in_words(bounds: Mapping[str, Any]) -> str:
    low, high = bounds.get("low"), bounds.get("high")
    if low is not None and high is not None:
        return f" from {low:,} to {high:,}"
    return f" from {low:,} up" if low is not None else "" if high is None else f" up to {high:,}"
