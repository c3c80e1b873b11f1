"""The sentences that go with the tables, in the terminal, on the page and in LaTeX."""

from typing import Any

from guidekit.evaluation.results import FEWEST_TO_MARK


def sample_size(results: dict[str, Any]) -> str:
    settings = results["settings"]
    n, per_input, seeds = settings["n"], settings.get("per_input") or 1, settings["seeds"]
    size = f"{n} texts a row" if per_input == 1 else f"{per_input} texts for each of {n} inputs"
    if len(seeds) == 1:
        size += f" (seed {seeds[0]})"
    else:
        size += f" under each of {len(seeds)} seeds ({', '.join(map(str, seeds))})"
    if settings["scored_by"]:
        size += f", scored by the judge {settings['scored_by']}"
    size += ", with 95% bootstrap intervals" + (
        " over the inputs." if per_input > 1 and n > 1 else "."
    )
    if tuning := results.get("tuning"):
        others = len(tuning["inputs"])
        size += f" Settings were chosen by {tuning['measure']} on {others} other inputs."
    return size


def mark(results: dict[str, Any], reference: str | None = None) -> str:
    """What the mark means in a table of differences, or of rows that are set against one."""
    n, per_input = results["settings"]["n"], results["settings"].get("per_input") or 1
    if (per_input if n == 1 else n) < FEWEST_TO_MARK:
        return f"No difference is marked as measurable: that takes {FEWEST_TO_MARK} inputs."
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
