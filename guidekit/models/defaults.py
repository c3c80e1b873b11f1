"""The sampling settings that a folder's config.json says suit its weights."""

from collections.abc import Mapping
from typing import Any

from guidekit.models.statistics import UNITS
from guidekit.plugin.options import Options, option

_METHOD_TABLES = ("methods", "methods_in_rewrites", "methods_with_context")


class _Stored(Options):
    order: str | None = None
    temperature: float | None = option(None, "", low=0, high=100)
    top_p: float | None = option(None, "", low=0, high=1)
    min_length: int | None = option(None, "", low=0)
    presence_penalty: float | None = option(None, "", low=0, high=100)
    tokens_per_step: float | None = option(None, "", low=1, high=1024)


def read_defaults(stored: Mapping[str, Any], where: str) -> dict[str, dict[str, Any]]:
    """By unit: settings of `sample`, and the method tables that `method_options` reads."""
    defaults = {}
    for unit, table in stored.items():
        if unit not in UNITS:
            raise ValueError(f"its defaults are for {unit}, which is no unit")
        settings = dict(table)
        methods = {key: _by_method(settings.pop(key)) for key in _METHOD_TABLES if key in settings}
        checked = _Stored.create(settings, f"{where}, defaults").values()
        given = {name: value for name, value in checked.items() if value is not None}
        defaults[unit] = given | methods
    return defaults


def method_options(
    defaults: Mapping[str, Any], is_rewrite: bool, has_context: bool
) -> dict[str, dict[str, Any]]:
    """Each method's options by its name, from the tables that apply. A later table wins.

    A scale that was tuned for free text can be too high elsewhere: guidance amplifies a context
    along with the label, and a rewrite has only a few words in which to show it.
    """
    options: dict[str, dict[str, Any]] = {}
    for table, applies in zip(_METHOD_TABLES, (True, is_rewrite, has_context), strict=True):
        if applies:
            for name, changed in defaults.get(table, {}).items():
                options[name] = options.get(name, {}) | changed
    return options


def _by_method(table: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: dict(options) for name, options in table.items()}
