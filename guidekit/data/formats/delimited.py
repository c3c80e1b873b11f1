"""CSV, TSV and plain text. The `csv` module finds the separator, from the header alone if it can.

A header is short and regular, where prose is full of commas, semicolons and quotation marks.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from guidekit.data.formats import grid
from guidekit.data.formats.quoting import Dialect, split_rows
from guidekit.data.options import Reading
from guidekit.data.table import Table, no_rows
from guidekit.support.files import MOST_LINE_CHARACTERS

_SEPARATORS = ",\t;|"
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 1_000_000
_SNIFFED_CHARACTERS = 2000
_QUOTED_CELL = re.compile(r'"[^"]*"')


def delimited_table(source: str, lines: Iterator[str], ending: str, reading: Reading) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_CHARACTERS))
    sample = _sample(lines)
    if not any(line.strip() for line in sample):
        raise no_rows(source)
    usual = "\t" if ending in (".tsv", ".tab", ".txt") else ","
    start, separator = _find_start(sample, usual, reading)
    if ending == ".txt" and not _is_table(sample, start, separator, reading):
        return _plain_text(source, chain(sample, lines))

    dialect = Dialect.of(sample[start:], separator, has_header=not reading.no_header)
    rows = split_rows(source, chain(sample[start:], lines), dialect, start + 1)
    first = next(rows)
    table = grid.grid_table(source, first[1], chain([first], rows), reading)
    table.skipped_rows = sum(bool(line.strip(_SEPARATORS + " \r\n")) for line in sample[:start])
    return table


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) == _SAMPLE_LINES or size > _SAMPLE_CHARACTERS:
            break
    return sample


def _find_start(sample: list[str], usual: str, reading: Reading) -> tuple[int, str]:
    """The place of the table's first line, and its separator."""
    filled = next(place for place, line in enumerate(sample) if line.strip())
    top = sample[: filled + grid.HEADER_SEARCH_ROWS]
    if not reading.no_header:
        separators = [_header_separator(line, usual, reading) for line in top]
        rows = list(map(_cells, top, separators))
        header = grid.find_header(rows, reading)
        if header is not None:
            return header, separators[header]
    return filled, _body_separator(top[filled:], usual)


def _header_separator(line: str, usual: str, reading: Reading) -> str:
    """The separator that gives the most known names, were this line the header."""
    candidates = [usual, *(_sniffed(line, choice) for choice in (_SEPARATORS, ";|"))]
    found = [separator for separator in candidates if separator]
    return max(found, key=lambda separator: grid.known_names(_cells(line, separator), reading))


def _body_separator(lines: list[str], usual: str) -> str:
    """With no header to go by. Prose may have a comma in each line, so a comma comes last."""
    if usual == "\t":
        return usual
    unquoted = _QUOTED_CELL.sub("x", "".join(lines))
    outlines = [re.sub(r"[^\t;|]+", "x", line) for line in unquoted.splitlines() if line]
    return _sniffed("\n".join(outlines), "\t;|") or usual


def _sniffed(text: str, separators: str) -> str | None:
    try:
        return csv.Sniffer().sniff(text[:_SNIFFED_CHARACTERS].strip("\r\n"), separators).delimiter
    except csv.Error:
        return None


def _cells(line: str, separator: str) -> grid.Cells:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _is_table(sample: list[str], start: int, separator: str, reading: Reading) -> bool:
    """Whether a .txt file is a table, as spreadsheets save one, and not one text a line."""
    if reading.text_column or reading.label_column:
        return True
    cells = _cells(sample[start], separator)
    names = grid.known_names(cells, reading)
    is_prose = separator + " " in sample[start] and names < len(cells)
    if names and grid.filled(cells) > 1 and not is_prose:
        return True
    tabs = [line.strip().count("\t") for line in sample[start:] if line.strip()]
    return len(tabs) > 1 and min(tabs) == max(tabs) > 0


def _plain_text(source: str, lines: Iterator[str]) -> Table:
    records = (
        (f"{source}, row {number}", {"text": line.rstrip("\r\n")})
        for number, line in enumerate(lines, 1)
        if line.strip()
    )
    return Table(source, {"text": "text"}, records, "lines")
