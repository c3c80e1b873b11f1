"""Results as tables of text, for the terminal and the report."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from guidekit.evaluation.results import PLAIN
from guidekit.support.terminal import printable

Rows = list[list[str]]
TITLES = {
    "mse": "MSE",
    "cross_entropy": "Cross-entropy",
    "accuracy": "Top label",
    "perplexity": "Perplexity",
    "perplexity_words": "Perplexity, words only",
    "distinct_2": "Distinct-2",
    "repeated": "Repeated words",
    "doubled": "Doubled word",
    "words": "Words",
    "drift_x0": "Drift of x0",
    "drift_state": "Drift of the state",
}
HEADLINE = ("mse", "accuracy", "perplexity", "distinct_2", "repeated", "words")


def number(value: float | None, like: float | None = None, sign: str = "") -> str:
    """Three figures or so. The ends of an interval take the decimals of its value, `like`."""
    if value is None:
        return "n/a"
    size = abs(value if like is None else like)
    return f"{value:{sign},.{0 if size >= 100 else 1 if size >= 5 else 3 if size >= 0.1 else 4}f}"


def with_interval(found: dict[str, Any] | None, sign: str = "") -> str:
    if found is None or found["value"] is None:
        return "" if found is None else "n/a"
    like = max(abs(found["low"]), abs(found["high"]))
    value, low, high = (number(found[part], like, sign) for part in ("value", "low", "high"))
    return f"{value}\n{low} to {high}"


def measure_names(results: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for cell in results["cells"] for name in cell["measures"]))


def headline_names(results: dict[str, Any]) -> list[str]:
    """The main built-in measures, and all of other people's."""
    return [name for name in measure_names(results) if name in HEADLINE or name not in TITLES]


def cell_rows(results: dict[str, Any], names: list[str]) -> Rows:
    rows = [["Method @ scale", *(TITLES.get(name, name) for name in names)]]
    for cell in results["cells"]:
        rows.append([cell["name"], *(with_interval(cell["measures"].get(n)) for n in names)])
    return rows


def difference_rows(results: dict[str, Any], names: list[str]) -> Rows:
    """Each method against plain conditioning, and against the first method at the same scale."""
    cells = {cell["name"]: cell for cell in results["cells"]}
    first = [cell for cell in cells.values() if cell["method"] == results["cells"][2]["method"]]
    rows = [["Difference", *(TITLES.get(name, name) for name in names)]]
    against_plain = [d for d in results["differences"] if d["b"] == PLAIN]
    against_first = [
        d
        for d in results["differences"]
        if cells[d["b"]] in first
        and (len(first) == 1 or cells[d["a"]]["scale"] == cells[d["b"]]["scale"])
    ]
    for found in against_plain + against_first:
        cells_of_row = (with_interval(found["measures"].get(name), "+") for name in names)
        rows.append([f"{found['a']}\nminus {found['b']}", *cells_of_row])
    return rows


def print_comparison(results: dict[str, Any]) -> None:
    names, about = headline_names(results), results["settings"]
    _print(cell_rows(results, names))
    _print(difference_rows(results, [n for n in names if n in ("mse", "accuracy", "perplexity")]))
    _say(f"{about['n']} texts a row, scored by the judge {about['judge']}, with 95% intervals.")
    _say(f"Report: {results['report']}")


def print_evaluation(result: dict[str, Any]) -> None:
    rows = [["Measure", "Value", "95% interval"]]
    for name, (low, high) in result["intervals"].items():
        value, _, interval = with_interval(
            {"value": result[name], "low": low, "high": high}
        ).partition("\n")
        rows.append([TITLES.get(name, name), value, interval])
    _print(rows)
    _say(f"{result['n']} texts, {result['empty']} of them empty. Judge: {result['judge']}.")


def _print(rows: Rows) -> None:
    def cell(text: str, interval: bool) -> Text:
        first, *rest = (printable(line) for line in text.split("\n"))
        return Text.assemble(first, *(("\n" + line, "dim" if interval else "") for line in rest))

    table = Table(box=None, pad_edge=False)
    for place, title in enumerate(rows[0]):
        table.add_column(cell(title, False), justify="right" if place else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(cell(text, place > 0) for place, text in enumerate(row)))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table, "")


def _say(line: str) -> None:
    print(printable(line))
