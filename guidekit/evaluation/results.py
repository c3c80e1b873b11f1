"""A finished comparison as JSON values."""

from itertools import combinations
from typing import Any

import numpy as np

from guidekit.evaluation.cells import BUILT_IN_ROWS, REFERENCES, Cell, agree, at_setting
from guidekit.evaluation.measure import Measure, estimate

FEWEST_TO_MARK = 10  # with fewer inputs, a bootstrap interval is too narrow to trust
_ROUNDING = 1e-5  # a text's score varies by less than this share with the batch that it is in


def summarise(cells: list[Cell], settings: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """`about` says how each measure is shown."""
    generated = [cell for cell in cells if cell.file]
    return {
        "settings": settings,
        "about": about,
        "cells": [_summary(cell) | _compared_with(cell, generated) for cell in cells],
        "differences": [_difference(b, a) for a, b in combinations(generated, 2)],
    }


def reference_of(cell: Cell, cells: list[Cell]) -> Cell:
    plain = [own for own in cells if own.method in REFERENCES] or cells[:1]
    return at_setting(plain, cell.setting)


def _compared_with(cell: Cell, cells: list[Cell]) -> dict[str, Any]:
    """Its `reference`, and its `rivals`: the first method's rows at the same budget and setting."""
    methods = [own for own in cells if own.method not in BUILT_IN_ROWS]
    first = [own for own in methods if own.method == methods[0].method]
    has_scales = len({own.scale for own in first}) > 1 and not cell.is_tuned
    setting = {
        k: v for k, v in cell.setting.items() if k == "budget" or not (cell.is_tuned or k == "k")
    }
    rivals = [
        own.name
        for own in first
        if agree(own.setting, setting) and (own.scale == cell.scale or not has_scales)
    ]
    is_other_method = cell.method not in BUILT_IN_ROWS and cell.method != first[0].method
    return {
        "reference": reference_of(cell, cells).name,
        "rivals": rivals if is_other_method else [],
    }


def _summary(cell: Cell) -> dict[str, Any]:
    return {
        "name": cell.name,
        "method": cell.method,
        "scale": cell.scale,
        "setting": cell.setting,
        "n": len(cell.judged.texts),
        "empty": sum(not text.strip() for text in cell.judged.texts),
        "samples": cell.file,
        "seeds": [
            {"seed": seed, "samples": own.file, "environment": own.environment}
            for seed, own in cell.by_seed.items()
        ],
        "measures": {
            name: estimate(measure) | _spread(cell, name) for name, measure in cell.measures.items()
        },
        "cost": cell.cost,
        "drift": cell.drift,
    }


def _spread(cell: Cell, name: str) -> dict[str, Any]:
    """With several seeds, the value under each, and their standard deviation."""
    values = [own.measures[name].value for own in cell.by_seed.values()]
    if len(values) < 2:
        return {}
    return {"sd": _or_none(np.std(values, ddof=1)), "by_seed": [_or_none(x) for x in values]}


def _or_none(value: float | np.floating) -> float | None:
    return float(value) if np.isfinite(value) else None


def _difference(a: Cell, b: Cell) -> dict[str, Any]:
    """a − b, with the same inputs drawn from both in each resample."""
    measures = {k: estimate(v, b.measures[k]) for k, v in a.measures.items() if k in b.measures}
    measurable = {k: _is_measurable(found, b.measures[k]) for k, found in measures.items()}
    return {"a": a.name, "b": b.name, "measures": measures, "measurable": measurable}


def _is_measurable(difference: dict[str, Any], base: Measure) -> bool:
    """Whether there are enough inputs, and the interval leaves out 0."""
    if difference["value"] is None or len(base.totals) < FEWEST_TO_MARK:
        return False
    least = _ROUNDING * abs(base.value)
    return difference["low"] > least or difference["high"] < -least
