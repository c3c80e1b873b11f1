"""The sampling settings that a folder's config.json says suit its weights."""

from collections.abc import Mapping
from typing import Any

from guidekit.models.statistics import UNITS
from guidekit.plugin.options import Options, option


class _Stored(Options):
    order: str | None = None
    temperature: float | None = option(None, "", low=0, high=100)
    presence_penalty: float | None = option(None, "", low=0, high=100)
    tokens_per_step: float | None = option(None, "", low=1, high=1024)


def read_defaults(stored: Mapping[str, Any], where: str) -> dict[str, dict[str, Any]]:
    """By unit: settings of `sample`, and under `methods` each method's options by its name."""
    defaults = {}
    for unit, table in stored.items():
        if unit not in UNITS:
            raise ValueError(f"its defaults are for {unit}, which is no unit")
        settings = dict(table)
        methods = {name: dict(options) for name, options in settings.pop("methods", {}).items()}
        checked = _Stored.create(settings, f"{where}, defaults").values()
        given = {name: value for name, value in checked.items() if value is not None}
        defaults[unit] = given | {"methods": methods}
    return defaults
