"""The rows of a comparison: each method at every scale and every varied setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from guidekit.evaluation.methods import METHOD_ONLY, Method
from guidekit.evaluation.shared import laid_over
from guidekit.evaluation.spec import MOST_CELLS
from guidekit.plugin.registry import parse
from guidekit.support.errors import GuidekitError

_NAME_PLUGINS = ("schedule", "order", "family")


@dataclass(frozen=True)
class Row:
    """`arguments` are those of `sample` that are its own, and `setting` has the varied ones.

    A row with a `budget` gets its `k` by measuring.
    """

    method: Method
    arguments: dict[str, Any]
    setting: dict[str, str] = field(default_factory=dict)
    budget: float | None = None
    k: int | None = None


def with_option(spec: Any, option: str, value: Any) -> dict[str, Any]:
    return parse(spec) | {option: value}


def varied(row: Row, vary: Mapping[str, list[str]], shared: Mapping[str, Any]) -> list[Row]:
    """The row at every combination of the names that bear on it. What it sets itself stays."""
    rows = [row]
    for name in sorted(vary, key=lambda name: "." in name):  # a flag may bring a plugin
        rows = [new for old in rows for new in _along(old, name, vary[name], shared) or [old]]
        if len(rows) > MOST_CELLS:
            raise GuidekitError(f"vary gives {row.method.name} over {MOST_CELLS} rows, the limit")
    return rows


def _along(row: Row, name: str, values: list[str], shared: Mapping[str, Any]) -> list[Row]:
    changes = [_change(row, name, value, shared) for value in values]
    return [
        replace(row, arguments=row.arguments | change, setting=row.setting | {name: value})
        for value, change in zip(values, changes, strict=True)
        if change
    ]


def _change(row: Row, name: str, value: str, shared: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that give the row this value, or none if the name does not bear on it."""
    plugin, _, option = name.rpartition(".")
    if not plugin:
        is_for_methods = row.method.is_baseline and name in METHOD_ONLY
        return {} if is_for_methods or name in row.arguments else {name: value}

    def is_open(spec: Any) -> bool:
        given = parse(spec)
        return given["name"].casefold() == plugin.casefold() and option not in given

    arguments = laid_over(shared, row.arguments)
    change: dict[str, Any] = {
        flag: with_option(arguments[flag], option, value)
        for flag in _NAME_PLUGINS
        if flag in arguments and is_open(arguments[flag])
    }
    methods = arguments["guidance"]
    if not row.method.is_baseline and any(map(is_open, methods)):
        if option == "scale" and "scale" in arguments and is_open(methods[0]):
            raise GuidekitError(f"{row.method.name} is given a scale, so {name} cannot be varied")
        change["guidance"] = [with_option(m, option, value) if is_open(m) else m for m in methods]
    return change
