"""Choose a table's columns: those that the flags give, or else those of the usual names."""

from collections.abc import Sequence

from guidekit.data import names
from guidekit.data.cells import class_name
from guidekit.data.options import Reading
from guidekit.data.table import Table
from guidekit.data.weights import NumberColumns, WeightColumns
from guidekit.support.errors import GuidekitError


def text_columns(table: Table, reading: Reading) -> list[str]:
    """The column of the text, or those of its sentences."""
    if reading.text_column:
        return [table.column(reading.text_column, "--text-column")]
    if "text" in table.columns:
        return ["text"]
    sentences: list[str] = []
    while (key := f"sentence{len(sentences) + 1}") in table.columns:
        sentences.append(key)
    if sentences:
        return sentences
    found = only_one(table, names.TEXT, "text", "--text-column")
    found = found or first_of(table, ["story"]) or sole_column(table)
    if found is None:
        raise table.lacks("text column", "--text-column")
    return [found]


def first_of(table: Table, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in table.columns), None)


def only_one(table: Table, keys: Sequence[str], what: str, flag: str) -> str | None:
    """The column that has one of these names. Two such columns are refused."""
    found = [key for key in table.columns if key in keys]
    if len(found) > 1:
        raise GuidekitError(
            f"{table.source}: each of {table.names(found)} may hold the {what}; "
            f"name one with {flag}"
        )
    return found[0] if found else None


def sole_column(table: Table) -> str | None:
    """A file with no header and one column needs no flag to choose it."""
    is_sole = table.layout in ("lines", "no header") and len(table.columns) == 1
    return next(iter(table.columns)) if is_sole else None


def given_label_columns(table: Table, reading: Reading) -> list[str]:
    keys = [table.column(given, "--label-column") for given in reading.label_column]
    if len(set(keys)) < len(keys):
        raise GuidekitError(f"{table.source}: --label-column gives one column twice")
    return keys


def weight_columns(table: Table, keys: Sequence[str], reading: Reading) -> WeightColumns:
    """Each column is a label, of its own name unless `label_names` gives another."""
    labels = reading.label_names or [class_name(table.columns[key], table.source) for key in keys]
    if len(labels) != len(keys) or "" in labels:
        raise GuidekitError(
            f"{table.source}: --label-names must have one name for each of {table.names(keys)}"
        )
    return WeightColumns(dict(zip(keys, labels, strict=True)))


def no_labels(table: Table, numbers: NumberColumns, what: str) -> GuidekitError:
    """The error for a table in which no column surely holds labels."""
    if not numbers.has_rows:
        return GuidekitError(f"{table.source} has no rows with text")
    if len(numbers.found) < 2 or table.layout == "no header":
        return table.lacks(what, "--label-column")
    return GuidekitError(
        f"{table.source} has no {what}, and the numbers in {table.names(numbers.found)} may not "
        "all be weights; give --label-column once for each that is, or for the column of classes"
    )


def describe(table: Table, texts: Sequence[str], labels: Sequence[str], role: str) -> str:
    """Which columns were taken, for the log."""
    parts = [f"text from {table.names(texts)}"] if texts else []
    if labels:
        parts.append(f"{role} from {table.names(labels)}")
    if table.skipped_rows:
        parts.append(f"skipped {table.skipped_rows} rows above the header")
    return f"{table.source}: {'; '.join(parts)}"
