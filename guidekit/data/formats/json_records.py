"""JSON Lines, a JSON array of objects, or one object that holds a whole table."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from typing import Any

from guidekit.data.table import Record, Records, Table, check_width, keyed_columns, no_rows
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def json_table(source: str, pieces: Iterator[str], first_line: str) -> Table:
    """`first_line` is the first of the pieces that holds anything."""
    start = first_line.strip()
    if start == "{" or start.startswith("["):
        objects = _Values(source, pieces).objects()
    else:
        objects = files.parse_json_lines(pieces, source)
    return table_of_objects(source, _unwrapped(source, objects))


def table_of_objects(source: str, objects: Iterable[tuple[str, Mapping[str, Any]]]) -> Table:
    """The table of located objects, whose keys may differ from one to the next."""
    columns: dict[str, str] = {}
    table = Table(source, columns, _keyed(objects, columns))
    if not table.peek(1):
        raise no_rows(source)
    return table


def _keyed(objects: Iterable[tuple[str, Mapping[str, Any]]], columns: dict[str, str]) -> Records:
    """Records by column key. New keys are added to `columns`."""
    names, own = None, {}
    for where, item in objects:
        if tuple(item) != names:
            names = tuple(item)
            own = keyed_columns([str(name) for name in names], where)
            columns.update({key: name for key, name in own.items() if key not in columns})
            check_width(len(columns), where)
        yield where, dict(zip(own, item.values(), strict=True))


def _unwrapped(source: str, objects: Records) -> Records:
    """The objects, or the rows inside the first if it is a whole table and stands alone."""
    first = next(objects, None)
    if first is None:
        return
    rows = _rows_inside(first[1])
    second = next(objects, None) if rows else None
    if rows and second is None:
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
    else:
        yield from chain([first], [second] if second else [], objects)


def _rows_inside(whole: Record) -> list[Record]:
    """The rows of `{"data": [...]}`, or of columns as `DataFrame.to_json` writes them."""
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


class _Values:
    """Reads an array's items, or indented objects, holding about one of them at a time."""

    def __init__(self, source: str, pieces: Iterator[str]) -> None:
        self._source, self._pieces = source, pieces
        self._text, self._place = "", 0
        self._decoder = json.JSONDecoder()

    def objects(self) -> Records:
        is_array = self._next_character() == "["
        self._place += is_array
        for number in count(1):
            if self._next_character() in ("]", ""):
                break
            where = f"{self._source}, row {number}"
            value = self._value(where)
            if not isinstance(value, dict):
                raise GuidekitError(f"{where}: expected a JSON object, not {brief(value)}")
            yield where, value
        if is_array and self._next_character() != "]":
            raise GuidekitError(f"{self._source} is cut short: its JSON array is not closed")
        self._place += is_array
        if self._next_character():
            raise GuidekitError(f"{self._source} has more text after the end of its JSON")

    def _next_character(self) -> str:
        """Skip to the next value. At the end of the file, the result is empty."""
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._place)
            self._place = gap.end() if gap else self._place
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _value(self, where: str) -> Any:
        while True:
            try:
                value, self._place = self._decoder.raw_decode(self._text, self._place)
            except RecursionError:
                raise files.too_deep(where) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if is_cut and len(self._text) - self._place > files.MOST_LINE_CHARACTERS:
                    raise files.too_long(where) from None
                if not is_cut or not self._read_more():
                    raise GuidekitError(f"{where} is not valid JSON: {error.msg}") from None
            else:
                files.check_nesting(value, where)
                return value

    def _read_more(self) -> bool:
        """At least double what is left, so that a long value is not parsed once for each line."""
        rest = self._text[self._place :]
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size > max(len(rest), 65_536):
                break
        self._text, self._place = rest + "".join(more), 0
        return bool(more)
