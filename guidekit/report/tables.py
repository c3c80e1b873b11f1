"""Results as tables of text, for the terminal and the report."""

from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from guidekit.evaluation.cells import PLAIN
from guidekit.support.terminal import printable


class Entry(NamedTuple):
    """One cell of a table. `below` is a second line, such as an interval."""

    main: str
    below: str = ""


Rows = list[list[Entry]]


def number(value: float, like: float, sign: str = "") -> str:
    """Three figures or so. A value and the ends of its interval take the decimals of `like`."""
    decimals = 0 if like >= 100 else 1 if like >= 5 else 3 if like >= 0.1 else 4
    return f"{value:{sign},.{decimals}f}"


def with_interval(found: dict[str, Any] | None, sign: str = "") -> Entry:
    if found is None:
        return Entry("")
    if found["value"] is None:
        return Entry("n/a")
    like = max(abs(found["low"]), abs(found["high"]))
    value, low, high = (number(found[part], like, sign) for part in ("value", "low", "high"))
    return Entry(value, f"{low} to {high}")


def headline_names(results: dict[str, Any]) -> list[str]:
    return [name for name, about in results["about"].items() if about["headline"]]


def cell_rows(results: dict[str, Any], names: list[str]) -> Rows:
    rows = [_header("Method @ scale", results, names)]
    for cell in results["cells"]:
        rows.append([Entry(cell["name"]), *(with_interval(cell["measures"].get(n)) for n in names)])
    return rows


def difference_rows(results: dict[str, Any], names: list[str]) -> Rows:
    """Each method against plain conditioning, and against the first method at the same scale."""
    scales = {cell["name"]: cell["scale"] for cell in results["cells"]}
    first_method = results["cells"][2]["method"]  # after the two baselines
    first = [cell["name"] for cell in results["cells"] if cell["method"] == first_method]

    def is_against_first(found: dict[str, Any]) -> bool:
        return found["b"] in first and (len(first) == 1 or scales[found["a"]] == scales[found["b"]])

    shown = [found for found in results["differences"] if found["b"] == PLAIN]
    shown += filter(is_against_first, results["differences"])
    rows = [_header("Difference", results, names)]
    for found in shown:
        entries = (with_interval(found["measures"].get(name), "+") for name in names)
        rows.append([Entry(found["a"], f"minus {found['b']}"), *entries])
    return rows


def _header(corner: str, results: dict[str, Any], names: list[str]) -> list[Entry]:
    return [Entry(corner), *(Entry(results["about"][name]["title"]) for name in names)]


def print_comparison(results: dict[str, Any]) -> None:
    names, settings = headline_names(results), results["settings"]
    _print(cell_rows(results, names))
    _print(difference_rows(results, names))
    _say(
        f"{settings['n']} texts a row, scored by the judge {settings['judge']}, with 95% intervals."
    )
    _say(f"Report: {results['report']}")


def print_evaluation(result: dict[str, Any]) -> None:
    rows = [[Entry("Measure"), Entry("Value"), Entry("95% interval")]]
    for name, (low, high) in result["intervals"].items():
        value, interval = with_interval({"value": result[name], "low": low, "high": high})
        rows.append([Entry(result["titles"][name]), Entry(value), Entry(interval)])
    _print(rows)
    _say(f"{result['n']} texts, {result['empty']} of them empty. Judge: {result['judge']}.")


def _print(rows: Rows) -> None:
    def styled(entry: Entry, column: int) -> Text:
        text = Text(printable(entry.main))
        if entry.below:
            text.append("\n" + printable(entry.below), "dim" if column else "")
        return text

    table = Table(box=None, pad_edge=False)
    for column, title in enumerate(rows[0]):
        table.add_column(styled(title, 0), justify="right" if column else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(styled(entry, column) for column, entry in enumerate(row)))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table, "")


def _say(line: str) -> None:
    print(printable(line))
