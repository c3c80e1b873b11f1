"""Turn the records of a user's tables into texts and labels."""

import hashlib
import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from guidekit.data.sentences import split_sentences
from guidekit.data.tables import Table, open_table
from guidekit.models.statistics import UNITS
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.files import PathLike, as_list
from guidekit.support.labels import normalised

Sources = PathLike | Sequence[PathLike]
MOST_CHARACTERS = 100_000
_NOT_A_LABEL = re.compile(r"|(.*[ _])?id|storyid|index|idx|story|unit|unnamed.*", re.IGNORECASE)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """One text. Rows that share `story` come from the same story."""

    text: str
    sentences: list[str]
    unit: str
    story: str
    labels: dict[str, float]


class Rows:
    """The rows of several tables, which can be gone through more than once."""

    def __init__(self, tables: list[Table], labelled: bool) -> None:
        self._tables, self._labelled = tables, labelled
        self._counted = False

    def __iter__(self) -> Iterator[Row]:
        for table in self._tables:
            yield from self._read(table)
        self._counted = True

    def _read(self, table: Table) -> Iterator[Row]:
        text_columns = _text_columns(table)
        read_labels = _label_reader(table, text_columns) if self._labelled else None
        unit_column, story_column = table.find("unit"), table.find("story") or table.find("storyid")
        kept = blank = 0
        whole = None
        for where, record in table:
            parts = [part for name in text_columns if (part := clean_text(record[name], where))]
            if not parts:
                blank += 1
                continue
            text = " ".join(parts)
            sentences = parts if len(text_columns) > 1 else split_sentences(text)
            unit = _unit(record.get(unit_column or ""), sentences, where)
            given = record.get(story_column) if story_column else None
            if given not in (None, ""):
                story = str(given)
            elif whole and unit == "sentence" and text in whole.text:
                story = whole.story
            else:
                story = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
            row = Row(
                text, sentences, unit, story, read_labels(record, where) if read_labels else {}
            )
            whole = row if unit == "story" else whole
            kept += 1
            yield row
        if not kept:
            raise GuidekitError(f"{table.source} has no rows with text")
        if blank and not self._counted:
            _log.warning("%s: dropped %d rows with no text", table.source, blank)


def source_list(sources: Sources) -> list[str]:
    names = as_list(sources)
    if not names:
        raise GuidekitError("no input was given")
    return [os.fspath(name) for name in names]


@contextmanager
def open_rows(sources: Sources, *, labelled: bool) -> Iterator[Rows]:
    with ExitStack() as stack:
        tables = [stack.enter_context(open_table(source)) for source in source_list(sources)]
        yield Rows(tables, labelled)


def _text_columns(table: Table) -> list[str]:
    if text := table.find("text"):
        return [text]
    columns: list[str] = []
    while column := table.find(f"sentence{len(columns) + 1}"):
        columns.append(column)
    if not columns:
        raise table.lacks("text column")
    return columns


def clean_text(text: Any, where: str) -> str:
    if text is not None and not isinstance(text, str):
        raise GuidekitError(f"{where}: the text must be a string, not {brief(text)}")
    if len(text or "") > MOST_CHARACTERS:
        raise GuidekitError(
            f"{where}: the text is over the limit of {MOST_CHARACTERS:,} characters"
        )
    if re.search("[\ud800-\udfff]", text or ""):
        raise GuidekitError(f"{where}: the text is not valid Unicode")
    return unicodedata.normalize("NFC", " ".join((text or "").split()))


def _unit(given: Any, sentences: list[str], where: str) -> str:
    unit = str(given or "").strip().lower() or ("story" if len(sentences) > 1 else "sentence")
    if unit not in UNITS:
        raise GuidekitError(f"{where}: the unit must be sentence or story, not {brief(given)}")
    return unit


def _label_reader(
    table: Table, text_columns: list[str]
) -> Callable[[dict[str, Any], str], dict[str, float]]:
    if column := table.find("labels") or table.find("label"):
        return lambda record, where: read_label(record[column], where)
    first = [record for _, record in islice(table, 1000)]
    columns = [
        name
        for name in table.columns
        if name not in text_columns
        and not _NOT_A_LABEL.fullmatch(name)
        and _numeric([record[name] for record in first])
    ]
    if len(columns) < 2:
        raise table.lacks("labels (a label or labels column, or a numeric column for each label)")
    _log.info("%s: the labels are the numeric columns %s", table.source, ", ".join(columns))
    return lambda record, where: normalised({name: record[name] or 0 for name in columns}, where)


def read_label(cell: Any, where: str) -> dict[str, float]:
    """Probabilities from weights by name, from a class name, or from a list of class names."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        try:
            cell = json.loads(cell)
        except ValueError:
            raise GuidekitError(f"{where}: the labels {brief(cell)} are not valid JSON") from None
    if isinstance(cell, dict):
        return normalised(cell, where)
    names = cell if isinstance(cell, list) else [cell]
    if not names or any(name is None or not str(name).strip() for name in names):
        raise GuidekitError(f"{where}: the label is missing")
    if any(not isinstance(name, str | int) for name in names):
        raise GuidekitError(f"{where}: expected a class name or weights by name, not {brief(cell)}")
    return normalised({unicodedata.normalize("NFC", str(name)): 1 for name in names}, where)


def _numeric(cells: list[Any]) -> bool:
    """Half the filled cells are enough, so that a stray one is refused and its column not lost."""
    filled = [str(cell) for cell in cells if cell not in (None, "")]
    numbers = [x for x in filled if re.fullmatch(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?%?\s*", x)]
    return 2 * len(numbers) >= len(filled)
