"""The files that a finished comparison writes."""

import csv
import io
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

from guidekit.evaluation.cells import Cell
from guidekit.evaluation.measure import estimate
from guidekit.support import files, formats

UNCONDITIONAL, PLAIN, REAL = "unconditional", "plain conditioning", "real texts"
CONTROL = ("mse", "cross_entropy", "accuracy")
REPORT = "report.html"


def write_results(folder: Path, cells: list[Cell], about: dict[str, Any]) -> dict[str, Any]:
    from guidekit.report.figures import draw_figures
    from guidekit.report.page import report

    generated = [cell for cell in cells if cell.file]
    results: dict[str, Any] = {
        "settings": about,
        "cells": [_summary(cell) for cell in cells],
        "differences": [_difference(b, a) for a, b in combinations(generated, 2)],
    }
    formats.write_header(folder / "results.json", "comparison", results)
    rows = (
        {key: cell[key] for key in ("method", "scale", "n", "empty")}
        | {"judge": about["judge"], **_flat(cell["measures"]), **cell["cost"]}
        for cell in results["cells"]
    )
    _write_csv(folder / "results.csv", rows)
    rows = ({"a": d["a"], "b": d["b"], **_flat(d["measures"])} for d in results["differences"])
    _write_csv(folder / "differences.csv", rows)
    figures = draw_figures(cells)
    for figure in figures:
        files.write_text(folder / "figures" / f"{figure.name}.svg", figure.svg)
    files.write_text(folder / REPORT, report(results, cells, figures))
    return results | {"report": str(folder / REPORT)}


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


def _flat(measures: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        name if part == "value" else f"{name}_{part}": number
        for name, parts in measures.items()
        for part, number in parts.items()
    }


def _write_csv(path: Path, records: Iterable[dict[str, Any]]) -> None:
    rows, text = list(records), io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_inert, line) for line in table)
    files.write_text(path, text.getvalue())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + cell if formula else cell
