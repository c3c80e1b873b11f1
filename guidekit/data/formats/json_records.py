"""JSON Lines, a JSON array of objects or of strings, or one object that holds a whole table."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from guidekit.data.table import (
    Record,
    Records,
    Table,
    check_width,
    keyed_columns,
    no_rows,
    table_of_lines,
)
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief

MOST_CHARACTERS = 200_000_000
_VALUE_START = re.compile(r"[^\s,]")


def json_table(source: str, pieces: Iterator[str], first_line: str) -> Table:
    """JSON Lines is streamed, and any other JSON is parsed whole."""
    if re.match(r"\s*\{\s*\S", first_line):
        objects = files.parse_json_lines(pieces, source)
    else:
        values = _values(source, pieces)
        if all(isinstance(value, str) for value in values):
            return table_of_lines(source, _located(source, values))
        objects = _located(source, values)
    head = list(islice(objects, 1))
    if head and (rows := _rows_inside(head[0][1])):
        head += islice(objects, 1)
        if len(head) == 1:
            return table_of_objects(source, _located(source, rows))
    return table_of_objects(source, chain(head, objects))


def table_of_objects(source: str, objects: Iterable[tuple[str, Mapping[str, Any]]]) -> Table:
    """The table of located objects, whose keys may differ from one to the next."""
    columns: dict[str, str] = {}
    table = Table(source, columns, _keyed(objects, columns))
    if not list(table.peek(1)):
        raise no_rows(source)
    return table


def _keyed(objects: Iterable[tuple[str, Any]], columns: dict[str, str]) -> Records:
    """Records by column key. New keys are added to `columns`."""
    names, own = None, {}
    for where, item in objects:
        if not isinstance(item, Mapping):
            raise GuidekitError(f"{where}: expected a JSON object, not {brief(item)}")
        if tuple(item) != names:
            names = tuple(item)
            own = keyed_columns([str(name) for name in names], where)
            columns.update(own | columns)
            check_width(len(columns), where)
        yield where, dict(zip(own, item.values(), strict=True))


def _values(source: str, pieces: Iterator[str]) -> list[Any]:
    """The items of an array, or values that follow one another, as `jq` writes them."""
    text = _whole_text(source, pieces)
    values, place = [], 0
    try:
        while start := _VALUE_START.search(text, place):
            value, place = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except ValueError as error:
        raise GuidekitError(f"{source} is not valid JSON: {error}") from None
    except RecursionError:
        raise files.too_deep(source) from None
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not items:
        raise no_rows(source)
    files.check_nesting(items, source)
    return items


def _whole_text(source: str, pieces: Iterator[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > MOST_CHARACTERS:
            raise GuidekitError(
                f"{source} is over the limit of {MOST_CHARACTERS:,} characters; "
                "save it as JSON Lines"
            )
    return "".join(kept)


def _located(source: str, values: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{source}, row {number}", value) for number, value in enumerate(values, 1))


def _rows_inside(whole: Any) -> list[Record]:
    """The rows of `{"data": [...]}`, or of columns as `DataFrame.to_json` writes them."""
    if not isinstance(whole, dict):
        return []
    for key in ("data", "rows", "records"):
        rows = whole.get(key)
        if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
            return rows
    columns = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells
        for name, cells in whole.items()
    }
    if not columns or not all(isinstance(cells, dict) for cells in columns.values()):
        return []
    index = next(iter(columns.values())).keys()
    if any(cells.keys() != index for cells in columns.values()):
        return []
    if len(columns) == 1 and not all(str(row).isdecimal() for row in index):
        return []  # one row, with weights by name
    return [{name: cells[row] for name, cells in columns.items()} for row in index]
