"""A finished comparison as JSON values."""

from itertools import combinations
from typing import Any

from guidekit.evaluation.cells import Cell
from guidekit.evaluation.measure import estimate


def summarise(cells: list[Cell], settings: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """`about` says how each measure is shown."""
    generated = [cell for cell in cells if cell.file]
    return {
        "settings": settings,
        "about": about,
        "cells": [_summary(cell) for cell in cells],
        "differences": [_difference(b, a) for a, b in combinations(generated, 2)],
    }


def _summary(cell: Cell) -> dict[str, Any]:
    return {
        "name": cell.name,
        "method": cell.method,
        "scale": cell.scale,
        "n": len(cell.judged.texts),
        "empty": cell.judged.texts.count(""),
        "samples": cell.file,
        "measures": {name: estimate(measure) for name, measure in cell.measures.items()},
        "cost": cell.cost,
        "drift": cell.drift,
    }


def _difference(a: Cell, b: Cell) -> dict[str, Any]:
    """a − b, with the same texts drawn from both in each resample."""
    measures = {k: estimate(v, b.measures[k]) for k, v in a.measures.items() if k in b.measures}
    return {"a": a.name, "b": b.name, "measures": measures}
