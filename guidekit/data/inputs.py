"""Read the files that say what to write: targets, contexts, prompts and texts to rewrite."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from guidekit.data import cells, columns, names
from guidekit.data.options import ReadOptions
from guidekit.data.sources import Source
from guidekit.data.table import Record, Table
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief

_GAP = "___"


class InputRow(NamedTuple):
    """A row's location, what was read from it, and its other columns by name."""

    where: str
    value: Any
    other: Mapping[str, Any] = {}


def read_sources(source: files.PathLike, reading: ReadOptions) -> Iterator[InputRow]:
    """Each row's text as it was typed, which may be empty."""
    with Source(source, reading).open() as table:
        keys = columns.text_columns(table, reading)
        for where, record in table:
            text = columns.joined_text(record, keys, where)
            yield InputRow(where, text, other_columns(table, record, keys))


def read_texts(source: files.PathLike, reading: ReadOptions) -> Iterator[tuple[str, str]]:
    """Only each row's location and text."""
    return ((row.where, row.value) for row in read_sources(source, reading))


def read_contexts(source: files.PathLike, reading: ReadOptions) -> Iterator[InputRow]:
    """Each row's `context` as it was typed. `text_column` names another column."""
    with Source(source, reading).open() as table:
        if reading.text_column:
            key: str | None = table.column(reading.text_column, "--text-column")
        else:
            key = table.first_of(names.CONTEXT) or table.sole_column()
        if key is None:
            raise table.lacks("context column", "--text-column")
        if table.skipped_rows:
            table.log_columns(contexts=[key])
        for where, record in table:
            context = cells.checked_text(record.get(key), where)
            if not context.strip():
                raise GuidekitError(f"{where}: the context is empty")
            yield InputRow(where, context, other_columns(table, record, [key]))


def read_targets(source: files.PathLike, reading: ReadOptions) -> Iterator[InputRow]:
    """Each row's target: a label's name, or weights by name."""
    with Source(source, reading).open() as table:
        column = columns.target_columns(table, reading, texts=[])
        if column is None:
            raise table.lacks("target column", "--label-column")
        for where, record, target in columns.with_targets(table, column, texts=[]):
            if target is None:
                raise columns.missing_field(table, column.keys, where)
            yield InputRow(where, target, other_columns(table, record, column.keys))


def read_prompts(source: files.PathLike, reading: ReadOptions) -> Iterator[InputRow]:
    """Each row's given words, as `{"prompt": text}` or `{"template": text}`."""
    with Source(source, reading).open() as table:
        keys: Sequence[str] = names.GIVEN
        if not table.first_of(keys):
            named = reading.text_column and table.column(reading.text_column, "--text-column")
            if not (key := named or table.sole_column()):
                raise table.lacks("prompt column", "--text-column")
            keys = [key]
        if table.skipped_rows:
            table.log_columns(prompts=[key for key in keys if key in table.columns])
        for where, record in table:
            given = given_words({key: record.get(key) for key in keys}, where)
            yield InputRow(where, given, other_columns(table, record, keys))


def given_words(by_column: Mapping[str, Any], where: str) -> dict[str, str]:
    """In a column of any other name, a text with a gap is a template."""
    texts = {key: cells.checked_text(cell, where) for key, cell in by_column.items()}
    filled = [(key, text) for key, text in texts.items() if text.strip()]
    if len(filled) != 1:
        found = "both" if filled else "neither"
        raise GuidekitError(f"{where}: it needs a prompt or a template, and has {found}")
    ((key, text),) = filled
    if key in names.GIVEN:
        return {key.removesuffix("s"): text}
    return {"template" if _GAP in text else "prompt": text}


def listed_prompt(item: Any, where: str) -> InputRow:
    """An item of a list from Python: a text, or a mapping that is read as a file's row."""
    if isinstance(item, str):
        return InputRow(where, given_words({"": item}, where))
    if not isinstance(item, Mapping):
        raise GuidekitError(f"{where}: expected a text or a dict, not {brief(item)}")
    given = given_words({key: item.get(key) for key in names.GIVEN}, where)
    return InputRow(where, given, {str(k): v for k, v in item.items() if k not in names.GIVEN})


def other_columns(table: Table, record: Record, used: Sequence[str]) -> dict[str, Any]:
    """By their names as written. A column with no name is left out."""
    others = (key for key in record if key not in used and table.columns.get(key))
    return {table.columns[key]: record[key] for key in others}


class OtherColumns:
    """The other columns of several files that pair row by row. They are kept as JSON text.

    One file may be read for several purposes. A column that any of them takes is left out.
    """

    def __init__(self) -> None:
        self._by_file: dict[object, list[dict[int, str]]] = {}

    def noting(self, source: Any, rows: Iterator[InputRow]) -> Iterator[tuple[str, Any]]:
        """Each row's location and value. The columns of a later file win over an earlier one's."""
        file = Path(source).resolve() if isinstance(source, str | PathLike) else object()
        by_row: dict[int, str] = {}
        self._by_file.setdefault(file, []).append(by_row)
        for number, row in enumerate(rows):
            if row.other:
                by_row[number] = json.dumps(row.other, default=str)
            yield row.where, row.value

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Columns that were read elsewhere."""
        deque(self.noting(None, (InputRow("", None, row) for row in rows)), maxlen=0)

    def of(self, row: int) -> dict[str, Any]:
        """As JSON values. NaN, which stands for an empty cell, is None."""
        merged: dict[str, Any] = {}
        for readings in self._by_file.values():
            first, *others = (
                json.loads(by_row.get(row, "{}"), parse_constant=lambda _: None)
                for by_row in readings
            )
            merged |= {k: v for k, v in first.items() if all(k in other for other in others)}
        return merged
