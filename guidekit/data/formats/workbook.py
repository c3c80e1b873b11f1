"""Excel workbooks, through `openpyxl`."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from guidekit.data.formats import grid
from guidekit.data.options import ReadOptions
from guidekit.data.table import Table, no_rows
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.formats import parsing
from guidekit.support.labels import label_key

# The texts of a workbook are in one part, which openpyxl holds in memory.
_MOST_UNPACKED_BYTES = 500_000_000


@contextmanager
def open_workbook(source: str, path: Path, reading: ReadOptions) -> Iterator[Table]:
    with parsing(source), warnings.catch_warnings(action="ignore"):
        _check_size(source, path)
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(workbook):
        sheet = _choose_sheet(source, workbook.worksheets, reading)
        top = _top(source, sheet)
        if not any(map(grid.filled, top)):
            raise no_rows(source)
        start = grid.first_row(top, reading)
        rows = (
            (f"{source}, row {number}", _padded(cells, len(top[0])))
            for number, cells in enumerate(_rows(source, sheet), 1)
            if number > start
        )
        yield grid.grid_table(source, top[:start], rows, reading)


def _check_size(source: str, path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())
    if size > _MOST_UNPACKED_BYTES:
        raise GuidekitError(
            f"{source} unpacks to more than the limit of {_MOST_UNPACKED_BYTES:,} bytes; "
            "save it as CSV"
        )


def _choose_sheet(source: str, sheets: list[Any], reading: ReadOptions) -> Any:
    """The sheet that `subset` names, or else the only one with a table."""
    if reading.subset:
        chosen = [sheet for sheet in sheets if label_key(sheet.title) == label_key(reading.subset)]
    else:
        tops = {sheet: _top(source, sheet) for sheet in sheets}
        used = [sheet for sheet in sheets if any(map(grid.filled, tops[sheet]))]
        headed = [sheet for sheet in used if grid.find_header(tops[sheet], reading) is not None]
        chosen = headed or used or sheets[:1]
    if len(chosen) != 1:
        titles = listing(brief(sheet.title) for sheet in chosen or sheets)
        raise GuidekitError(f"{source} has the sheets {titles}; name one of them with --subset")
    return chosen[0]


def _top(source: str, sheet: Any) -> list[grid.Cells]:
    rows = list(islice(_rows(source, sheet), grid.HEADER_SEARCH_ROWS))
    return [_padded(cells, max(map(len, rows))) for cells in rows]


def _padded(cells: grid.Cells, width: int) -> grid.Cells:
    """A sheet stores no empty cells at the end of a row."""
    return cells + [""] * (width - len(cells))


def _rows(source: str, sheet: Any) -> Iterator[grid.Cells]:
    """Every cell as text, as a CSV file of the sheet would have it."""
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the table
    with parsing(source):
        for values in sheet.iter_rows(values_only=True):
            cells = ["" if value is None else unescape(str(value)) for value in values]
            while cells and not cells[-1]:
                cells.pop()
            yield cells
