"""Rows of cells, from a delimited file or a sheet: where the header is, and what lies below it."""

from collections.abc import Iterable, Sequence

from guidekit.data.names import USUAL, column_key
from guidekit.data.options import Reading
from guidekit.data.table import Records, Table, keyed_columns
from guidekit.support.errors import GuidekitError

HEADER_SEARCH_ROWS = 30
Cells = list[str]


def filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def known_names(cells: Cells, reading: Reading) -> int:
    """How many cells are usual names of columns, or names that the flags give."""
    flags = [reading.text_column or "", *reading.label_column]
    given = {column_key(name) for name in flags if name and not name.isdecimal()}
    keys = [column_key(cell) for cell in cells if len(cell) < 1000]
    return sum(key in USUAL or key in given for key in keys)


def find_header(rows: Sequence[Cells], reading: Reading) -> int | None:
    """The place of the first row that has a known name, and only titles and notes above it."""
    named = [place for place, cells in enumerate(rows) if known_names(cells, reading)]
    headers = [place for place in named if _starts_table(rows, place, reading)]
    if len(headers) > 1 and _is_title(rows, headers[0], headers[1], reading):
        return headers[1]
    return headers[0] if headers else None


def _is_title(rows: Sequence[Cells], place: int, next_header: int, reading: Reading) -> bool:
    """Whether a usual name that stands alone, such as "Emotions", is a title over the table."""
    cells = rows[place]
    stands_alone = filled(cells) == 1 and bool(cells[0].strip())
    is_set_apart = len(cells) > 1 or not filled(rows[place + 1])
    return stands_alone and (is_set_apart or known_names(rows[next_header], reading) > 1)


def _starts_table(rows: Sequence[Cells], place: int, reading: Reading) -> bool:
    above = [cells for cells in rows[:place] if filled(cells) and not cells[0].startswith("#")]
    if known_names(rows[place], reading) > 1:
        return True
    return all(filled(cells) < filled(rows[place]) for cells in above)


def first_row(rows: Sequence[Cells], reading: Reading) -> int:
    """The place of the header, or else of the first row that holds anything."""
    header = None if reading.no_header else find_header(rows, reading)
    if header is not None:
        return header
    return next((place for place, cells in enumerate(rows) if filled(cells)), 0)


def grid_table(
    source: str, first: Cells, rows: Iterable[tuple[int, Cells]], reading: Reading
) -> Table:
    """The table of numbered rows. The first of them has the cells `first`."""
    if reading.no_header:
        columns = keyed_columns([str(place + 1) for place in range(len(first))], source)
        return Table(source, columns, _records(source, list(columns), rows, None), "no header")
    columns = keyed_columns(first, source)
    return Table(source, columns, _records(source, list(columns), rows, first), "header")


def _records(
    source: str, keys: list[str], rows: Iterable[tuple[int, Cells]], header: Cells | None
) -> Records:
    least = len(keys)
    while header and least > 1 and not header[least - 1].strip():
        least -= 1
    header_seen = False
    for number, cells in rows:
        # Files that were joined repeat their header. In one column, the same word may be data.
        if cells == header and (len(keys) > 1 or not header_seen):
            header_seen = True
            continue
        is_empty_cell = len(keys) == 1 and cells == [""]
        if not "".join(cells).strip() and not is_empty_cell:
            continue
        where = f"{source}, row {number}"
        if len(cells) < least:
            raise GuidekitError(f"{where} has only {len(cells)} of the table's {least} cells")
        if len(cells) > len(keys) and filled(cells[len(keys) :]):
            raise GuidekitError(
                f"{where} has {len(cells)} cells, and the table {len(keys)}; "
                "put a text that holds the separator in double quotes"
            )
        yield where, dict(zip(keys, cells, strict=False))
