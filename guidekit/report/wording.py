"""The sentences that go with the tables, in the terminal, on the page and in LaTeX."""

from typing import Any

from guidekit.evaluation.results import FEWEST_TO_MARK


def sample_size(results: dict[str, Any]) -> str:
    settings = results["settings"]
    n, seeds, judge = settings["n"], settings["seeds"], settings["scored_by"]
    if len(seeds) == 1:
        size = f"{n} texts a row (seed {seeds[0]})"
    else:
        size = f"{n} texts a row under each of {len(seeds)} seeds ({', '.join(map(str, seeds))})"
    return f"{size}, scored by the judge {judge}, with 95% bootstrap intervals."


def mark(results: dict[str, Any], reference: str | None = None) -> str:
    """What the mark means in a table of differences, or of rows that are set against one."""
    if results["settings"]["n"] < FEWEST_TO_MARK:
        return f"No difference is marked as measurable: that takes {FEWEST_TO_MARK} texts a seed."
    difference = f"difference from {reference}" if reference else "difference"
    return (
        f"An asterisk marks a measurable {difference}, for better or worse: its paired 95% "
        "interval leaves out 0, with no correction for the number of comparisons."
    )


def warnings(results: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the figures."""
    notes = [f"{note}." for note in results["settings"]["notes"]]
    for cell in results["cells"]:
        if cell["empty"]:
            notes.append(f"{cell['name']} gave {cell['empty']} empty texts.")
    return notes


def earlier_runs(results: dict[str, Any]) -> list[str]:
    """Which samples came from the cache, and were made with other software or hardware."""
    now = results["provenance"]["environment"]
    files_by_change: dict[str, list[str]] = {}
    for cell in results["cells"]:
        for own in cell["seeds"]:
            if change := _change(own["environment"], now):
                files_by_change.setdefault(change, []).append(own["samples"])
    return [
        f"These samples are from an earlier run, with {change}: {', '.join(files)}."
        for change, files in files_by_change.items()
    ]


def _change(then: dict[str, str] | None, now: dict[str, str]) -> str:
    if then is None:
        return "versions that were not recorded"
    return ", ".join(f"{name} {value}" for name, value in then.items() if value != now.get(name))
