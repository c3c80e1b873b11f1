"""The files that a finished comparison writes."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from guidekit.evaluation.cells import Cell
from guidekit.support import files, formats
from guidekit.support.terminal import printable

_TRIED = "tuning.csv"


def write_report(folder: Path, results: dict[str, Any], cells: list[Cell]) -> Path:
    """Write the tables, the figures and the page, and return the page's path."""
    from guidekit.report.figures import draw_figures  # matplotlib is slow to import
    from guidekit.report.latex import SEEDS_TABLE, render_tables
    from guidekit.report.page import render_page

    formats.write_header(folder / "results.json", "comparison", results)
    judge = results["settings"]["scored_by"]
    settings = dict.fromkeys(name for cell in results["cells"] for name in cell["setting"])
    cell_rows = [
        {"method": cell["method"], "scale": cell["scale"], **(settings | cell["setting"])}
        | {"n": cell["n"], "empty": cell["empty"]}
        | {"score_judge" if "judge" in settings else "judge": judge, **_flat(cell["measures"])}
        | {"flops": None, **cell["cost"], "name": cell["name"]}
        for cell in results["cells"]
    ]
    _write_csv(folder / "results.csv", cell_rows)
    differences = [
        {"a": found["a"], "b": found["b"], **_flat(found["measures"])}
        | {f"{name}_measurable": differs for name, differs in found["measurable"].items()}
        for found in results["differences"]
    ]
    _write_csv(folder / "differences.csv", differences)

    for name in (SEEDS_TABLE, _TRIED):  # an earlier run may have had other options
        (folder / name).unlink(missing_ok=True)
    if tuning := results.get("tuning"):
        tried = [
            {"method": row["method"], "scale": row["scale"], **row["setting"]}
            | {tuning["measure"]: row["value"], "flops": row["flops"], "chosen": row["chosen"]}
            for row in tuning["tried"]
        ]
        _write_csv(folder / _TRIED, tried)
    for name, table in render_tables(results).items():
        files.write_text(folder / name, table)

    figures = draw_figures(cells, results["about"])
    for figure in figures:
        for suffix, content in (("svg", figure.svg), ("pdf", figure.pdf)):
            with files.replacing(folder / "figures" / f"{figure.name}.{suffix}") as scratch:
                scratch.write_bytes(content)
    page = folder / "report.html"
    files.write_text(page, render_page(results, cells, figures))
    return page


def _flat(measures: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        name if part == "value" else f"{name}_{part}": number
        for name, parts in measures.items()
        for part, number in parts.items()
        if part != "by_seed"
    }


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    files.write_text(path, text.getvalue())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    if re.fullmatch(r"-[\d.]+", text):  # a varied value
        return text
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
