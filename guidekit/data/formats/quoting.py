"""Split lines into cells, telling a writer's quoting from quotation marks that belong to the text.

CSV always has quoting. TSV comes in two kinds: pandas and spreadsheets quote cells, and most
other programs join them with tabs as they are. A row is read in the way that fits the table's
width. If both ways fit, the first rows of the file show which kind it is.
"""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

from guidekit.data.formats.grid import Cells
from guidekit.support.errors import GuidekitError
from guidekit.support.files import MOST_LINE_CHARACTERS, too_long


class _Lines:
    """Lines that can be put back, since a quoted cell may turn out to be none."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._returned: list[str] = []

    def take(self) -> str | None:
        return self._returned.pop() if self._returned else next(self._lines, None)

    def put_back(self, lines: list[str]) -> None:
        self._returned.extend(reversed(lines))


@dataclass(frozen=True)
class Dialect:
    """`padded`: a space follows each separator. `quotes`: whether the writer quotes, if known."""

    separator: str
    padded: bool
    width: int
    quotes: bool | None = None

    @classmethod
    def of(cls, sample: list[str], separator: str, *, has_header: bool) -> Self:
        """The dialect of a table that begins with these lines."""
        header = sample[0] if has_header else ""
        padded = separator != "\t" and separator + " " in header.rstrip()
        dialect = cls(separator, padded, width=sample[0].count(separator) + 1)
        if separator != "\t" or header.startswith('"'):
            return replace(dialect, quotes=True)
        if not has_header:
            dialect = replace(dialect, width=_first_width(sample, dialect))
        return replace(dialect, quotes=_writer_quotes(sample, dialect))

    def as_typed(self, line: str) -> Cells:
        cells = line.rstrip("\r\n").split(self.separator)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells

    def as_quoted(self, lines: Iterable[str]) -> Cells | None:
        """The first row of the lines, or None if its quotes are not as a writer leaves them."""
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.padded, strict=True
        )
        try:
            return next(reader)
        except csv.Error:
            return None

    def fits_as_typed(self, lines: list[str]) -> bool:
        return all(len(self.as_typed(line)) == self.width for line in lines if line.strip())


def split_rows(
    source: str, lines: Iterable[str], dialect: Dialect, first_number: int
) -> Iterator[tuple[int, Cells]]:
    """Each row's cells, with the row's number as a spreadsheet would show it."""
    remaining = _Lines(lines)
    for number in count(first_number):
        line = remaining.take()
        if line is None:
            return
        if '"' not in line:
            yield number, dialect.as_typed(line) if line.strip() else []
            continue
        cells, taken = _read_quoted(line, remaining, dialect)
        if dialect.separator == "\t" and not _is_quoted(cells, taken, dialect):
            remaining.put_back(taken[1:])
            cells = dialect.as_typed(line)
        if cells is None:
            raise _badly_quoted(f"{source}, row {number}", taken)
        yield number, cells


def _read_quoted(line: str, remaining: _Lines, dialect: Dialect) -> tuple[Cells | None, list[str]]:
    """The row that starts with `line`, read with quoting, and the lines that it took."""
    taken = []

    def row_lines() -> Iterator[str]:
        following: str | None = line
        size = 0
        while following is not None and size <= MOST_LINE_CHARACTERS:
            taken.append(following)
            size += len(following)
            yield following
            following = remaining.take() if size <= MOST_LINE_CHARACTERS else None

    cells = dialect.as_quoted(row_lines())
    if cells is None:  # spaces may follow the last closing quote
        cells = dialect.as_quoted([*taken[:-1], taken[-1].rstrip(" \r\n")])
    return cells, taken


def _is_quoted(cells: Cells | None, taken: list[str], dialect: Dialect) -> bool:
    """Whether the quotation marks in a row of a TSV file are its writer's."""
    if cells is None:
        return False
    if not dialect.fits_as_typed(taken):
        return len(cells) == dialect.width or not dialect.fits_as_typed(taken[:1])
    if len(cells) != dialect.width:
        return False
    if dialect.quotes is not None:
        return dialect.quotes
    return _needs_quoting(cells, taken)


def _needs_quoting(cells: Cells, taken: list[str]) -> bool:
    """Whether a writer had reason to quote. Spreadsheets take a comma for one."""
    if any('"' in cell for cell in cells):
        return True
    if len(taken) > 1:
        # These are whole rows between two marks of speech, unless the marks touch no words.
        spanning = [cell for cell in cells if "\t" in cell]
        return all(cell != cell.strip() for cell in spanning)
    typed = taken[0].rstrip("\r\n").split("\t")
    unquoted = [cell for cell, raw in zip(cells, typed, strict=True) if cell != raw]
    is_all_quoted = len(unquoted) == len(cells) > 1
    return is_all_quoted or all("," in cell or not cell for cell in unquoted)


def _writer_quotes(sample: list[str], dialect: Dialect) -> bool | None:
    """Whether these TSV lines come from a writer that quotes. None if they do not show it."""
    remaining = _Lines(sample)
    verdict = None
    while (line := remaining.take()) is not None:
        if '"' not in line:
            continue
        cells, taken = _read_quoted(line, remaining, dialect)
        if cells is None and verdict and remaining.take() is None:
            break  # the sample ends inside a cell
        if cells is None or _has_bare_quote(cells, "".join(taken)):
            return False
        if '""' in line or not dialect.fits_as_typed(taken):
            verdict = True if len(cells) == dialect.width else verdict
    return verdict


def _has_bare_quote(cells: Cells, row: str) -> bool:
    """A writer that quotes doubles every mark inside a cell."""
    return any('"' in cell and cell.replace('"', '""') not in row for cell in cells)


def _first_width(sample: list[str], dialect: Dialect) -> int:
    """The number of cells in the first row of a file with no header."""
    if dialect.fits_as_typed(sample):
        return dialect.width
    return len(dialect.as_quoted(sample) or dialect.as_typed(sample[0]))


def _badly_quoted(where: str, taken: list[str]) -> GuidekitError:
    if sum(map(len, taken)) > MOST_LINE_CHARACTERS:
        return too_long(f"{where}, where a double quote opens a cell,")
    return GuidekitError(
        f"{where}: a cell starts with a double quote, and does not end with one; "
        'put the whole cell in double quotes, and write those inside it as ""'
    )
