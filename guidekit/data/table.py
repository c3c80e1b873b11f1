"""A table: named columns, and records that stream by once."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import Any, Literal

from guidekit.data.names import column_key
from guidekit.support.errors import GuidekitError, brief, listing

MOST_COLUMNS = 1024
Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]
_log = logging.getLogger(__name__)


@dataclass
class Table:
    """Iterating gives each record with its location. A record's keys are those of `columns`.

    `columns` maps a key to the name as written. In JSON it grows as records bring new keys.
    `class_names` has the names that the source stores for a column of class numbers.
    `layout` is `typed` where the source names each value, and `lines` for a bare list of texts.
    """

    source: str
    columns: dict[str, str]
    records: Records
    layout: Literal["typed", "header", "no header", "lines"] = "typed"
    class_names: dict[str, list[str]] = field(default_factory=dict)
    skipped_rows: int = 0

    def __iter__(self) -> Records:
        return self.records

    def peek(self, count: int) -> Records:
        """Up to `count` of the next records, which iterating will still give."""
        self.records, ahead = tee(self.records)
        return islice(ahead, count)

    def column(self, given: str, flag: str) -> str:
        """The key of the column that a flag gives by name or by number."""
        if column_key(given) in self.columns:
            return column_key(given)
        numbered = {str(number): key for number, key in enumerate(self.columns, 1)}
        if given not in numbered:
            raise GuidekitError(
                f"{self.source} has no column {brief(given)} for {flag}; "
                f"its columns, numbered from 1, are {self.names(self.columns)}"
            )
        return numbered[given]

    def first_of(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key in self.columns), None)

    def only_one(self, keys: Collection[str], what: str, flag: str) -> str | None:
        """The column that has one of these names. Two such columns are refused."""
        found = [key for key in self.columns if key in keys]
        if len(found) > 1:
            raise GuidekitError(
                f"{self.source}: each of {self.names(found)} may hold the {what}; "
                f"name one with {flag}"
            )
        return found[0] if found else None

    def sole_column(self) -> str | None:
        """A list, or a file with no header and one column, needs no flag to choose it."""
        is_sole = self.layout in ("lines", "no header") and len(self.columns) == 1
        return next(iter(self.columns)) if is_sole else None

    def names(self, keys: Iterable[str]) -> str:
        """Columns for a message."""
        return listing((brief(self.columns[key], 40) for key in keys), 12)

    def log_columns(self, **roles: Sequence[str]) -> None:
        """Say which columns were taken, and for what."""
        parts = [f"{role} from {self.names(keys)}" for role, keys in roles.items() if keys]
        if self.skipped_rows:
            parts.append(f"skipped {self.skipped_rows} rows above the header")
        _log.info("%s: %s", self.source, "; ".join(parts))

    def lacks(self, what: str, flag: str) -> GuidekitError:
        """The error for a column that is not there."""
        if self.layout == "lines":
            return GuidekitError(f"{self.source} is plain text, and has no {what}")
        if self.layout == "no header":
            return GuidekitError(
                f"{self.source} has {len(self.columns)} columns and no header; "
                f"give the number of the {what} with {flag}, counting from 1"
            )
        message = f"{self.source} has no {what}, only {self.names(self.columns)}; "
        message += f"name it with {flag}"
        if self.layout == "header":
            message += "; if the first row is data, give --no-header, "
            message += "and --text-column and --label-column by number"
        return GuidekitError(message)


def table_of_lines(source: str, lines: Iterable[tuple[str, str]], header: str = "line") -> Table:
    """The table of located texts, in one column."""
    key = column_key(header)
    return Table(source, {key: header}, ((where, {key: line}) for where, line in lines), "lines")


def keyed_columns(names: Sequence[str], where: str) -> dict[str, str]:
    """Names by their keys. A column with no name gets a key that no name can have."""
    check_width(len(names), where)
    columns = {}
    for number, name in enumerate(names, 1):
        key = column_key(name) or f" {number}"
        if key in columns:
            raise GuidekitError(f"{where}: two columns are named {brief(name.strip())}")
        columns[key] = name.strip()
    return columns


def check_width(columns: int, where: str) -> None:
    if columns > MOST_COLUMNS:
        raise GuidekitError(f"{where} has {columns:,} columns, over the limit of {MOST_COLUMNS:,}")


def no_rows(source: str) -> GuidekitError:
    return GuidekitError(f"{source} has no rows")
