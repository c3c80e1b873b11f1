"""Results as tables of text, for the terminal, the page and LaTeX."""

from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from guidekit.evaluation.cells import REFERENCES
from guidekit.report import wording
from guidekit.report.decimals import decimals_for, number
from guidekit.support.terminal import printable


class Entry(NamedTuple):
    """One cell of a table. `below` is a second line, such as an interval."""

    main: str
    below: str = ""
    marked: bool = False


Rows = list[list[Entry]]


def headline_names(results: dict[str, Any]) -> list[str]:
    return [name for name, about in results["about"].items() if about["headline"]]


def reference(results: dict[str, Any]) -> str:
    """The baseline that the other rows are set against."""
    methods = [cell["method"] for cell in results["cells"]]
    return next((method for method in methods if method in REFERENCES), methods[0])


def cell_rows(results: dict[str, Any], names: list[str]) -> Rows:
    """A value is marked if it differs measurably from the reference row's."""
    decimals, marked = _decimals(results), _apart_from_their_references(results)
    rows, costs = [_header("Method @ scale", results, names)], _costs(results)
    for cell in results["cells"]:
        row = [Entry(cell["name"])]
        for name in names:
            entry = _with_interval(cell["measures"].get(name), decimals[name])
            row.append(entry._replace(marked=(cell["name"], name) in marked))
        rows.append([*row, costs[cell["name"]]])
    return rows


def difference_rows(results: dict[str, Any], names: list[str]) -> Rows:
    decimals = _decimals(results)
    rows = [_header("Difference", results, names, cost="FLOPs, ratio")]
    flops = {cell["name"]: cell["cost"].get("flops") for cell in results["cells"]}
    for found in _main_differences(results):
        row = [Entry(found["a"], f"minus {found['b']}")]
        for name in names:
            entry = _with_interval(found["measures"].get(name), decimals[name], signed=True)
            row.append(entry._replace(marked=found["measurable"].get(name, False)))
        rows.append([*row, Entry(_times(flops[found["a"]], flops[found["b"]]) or "n/a")])
    return rows


def seed_rows(results: dict[str, Any], names: list[str]) -> Rows:
    """Each row's standard deviation between seeds, and their range. One seed gives no table."""
    if len(results["settings"]["seeds"]) < 2:
        return []
    decimals, costs = _decimals(results), _costs(results)
    rows = [_header("SD between seeds", results, names, below="lowest to highest")]
    for cell in results["cells"]:
        if cell["seeds"]:
            entries = [_spread(cell["measures"].get(name), decimals[name]) for name in names]
            rows.append([Entry(cell["name"]), *entries, costs[cell["name"]]])
    return rows


def tuning_rows(results: dict[str, Any]) -> Rows:
    """Every setting that was tried, with a mark on those that were chosen."""
    if not ((tuning := results.get("tuning")) and tuning["tried"]):
        return []
    decimals = decimals_for(row["value"] for row in tuning["tried"])
    rows = [_header("Tried", results, [tuning["measure"]])]
    for row in tuning["tried"]:
        value = "n/a" if row["value"] is None else number(row["value"], decimals)
        cost = Entry(_gigaflops(row["flops"]))
        rows.append([Entry(row["name"]), Entry(value, marked=row["chosen"]), cost])
    return rows


def _header(
    corner: str, results: dict[str, Any], names: list[str], below: str = "", cost: str = "GFLOPs"
) -> list[Entry]:
    titles = [results["about"].get(name, {"title": name})["title"] for name in names]
    return [Entry(corner, below), *map(Entry, titles), Entry(cost)]


def _costs(results: dict[str, Any]) -> dict[str, Entry]:
    """Each row's FLOPs for a text, and below them their ratio to its reference's."""
    flops = {cell["name"]: cell["cost"].get("flops") for cell in results["cells"]}
    costs = {}
    for cell in results["cells"]:
        own = flops[cell["name"]]
        unknown = Entry("n/a" if cell["samples"] else "")
        ratio = _times(own, flops[cell["reference"]])
        costs[cell["name"]] = unknown if own is None else Entry(_gigaflops(own), ratio)
    return costs


def _gigaflops(flops: float) -> str:
    return number(flops / 1e9, decimals_for([flops / 1e9]))


def _times(flops: float | None, other: float | None) -> str:
    return f"{flops / other:.2f}x" if flops is not None and other else ""


def _decimals(results: dict[str, Any]) -> dict[str, int]:
    """A measure has the same decimals in every row of every table."""
    measures = [cell["measures"] for cell in results["cells"]]
    return {
        name: decimals_for(own[name]["value"] for own in measures if name in own)
        for name in results["about"]
    }


def _with_interval(found: dict[str, Any] | None, decimals: int, signed: bool = False) -> Entry:
    if found is None:
        return Entry("")
    if found["value"] is None:
        return Entry("n/a")
    value, low, high = (number(found[part], decimals, signed) for part in ("value", "low", "high"))
    return Entry(value, f"{low} to {high}")


def _spread(found: dict[str, Any] | None, decimals: int) -> Entry:
    if found is None:
        return Entry("")
    if found["sd"] is None:
        return Entry("n/a")
    values = found["by_seed"]
    return _with_interval({"value": found["sd"], "low": min(values), "high": max(values)}, decimals)


def _apart_from_their_references(results: dict[str, Any]) -> set[tuple[str, str]]:
    """Each (row, measure) that differs measurably from its reference's."""
    references = {cell["name"]: cell["reference"] for cell in results["cells"]}
    return {
        (row, name)
        for found in results["differences"]
        for row, other in ((found["a"], found["b"]), (found["b"], found["a"]))
        for name, differs in found["measurable"].items()
        if differs and references[row] == other
    }


def _main_differences(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Each row against its reference, and then against the first method."""
    cells = {cell["name"]: cell for cell in results["cells"]}
    pairs = [(found, cells[found["a"]]) for found in results["differences"]]
    shown = [found for found, cell in pairs if found["b"] == cell["reference"]]
    return shown + [found for found, cell in pairs if found["b"] in cell["rivals"]]


def print_comparison(results: dict[str, Any]) -> None:
    names = headline_names(results)
    _print(cell_rows(results, names))
    if spreads := seed_rows(results, names):
        _print(spreads)
    _print(difference_rows(results, names))
    _say(wording.sample_size(results))
    for warning in wording.warnings(results):
        _say(warning)
    _say(wording.mark(results, f"{reference(results)} (or the row after minus)"))
    _say(f"Report: {results['report']}")


def print_evaluation(result: dict[str, Any]) -> None:
    rows = [[Entry("Measure"), Entry("Value"), Entry("95% interval")]]
    for name, (low, high) in result["intervals"].items():
        found = {"value": result[name], "low": low, "high": high}
        entry = _with_interval(found, decimals_for(found.values()))
        rows.append([Entry(result["titles"][name]), Entry(entry.main), Entry(entry.below)])
    _print(rows)
    judge = f" Judge: {result['judge']}." if result["judge"] else ""
    _say(f"{result['n']} texts, {result['empty']} of them empty.{judge}")


def _print(rows: Rows) -> None:
    def styled(entry: Entry, column: int) -> Text:
        text = Text()
        if entry.marked:  # the mark goes first, so that the digits stay in line
            text.append(f"* {entry.main}", "bold")
        else:
            text.append(printable(entry.main))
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
