"""Labels that have a column each, and how to tell those columns from counts, years and ids."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations

from guidekit.data import cells
from guidekit.data.names import is_bookkeeping
from guidekit.data.table import Record, Table
from guidekit.support.errors import GuidekitError, brief

_SUMMED_ROWS = 200
_MOST_PLACEHOLDERS = 2
_ROUNDING = 0.025
# In fewer rows, some columns of 0 and 1 may sum to 1 by chance.
_ROWS_TO_TRUST_BITS = 20
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2},\d{3}\s*")


@dataclass(frozen=True)
class WeightColumns:
    """`labels` has each label's name by the key of its column."""

    labels: dict[str, str]

    @property
    def keys(self) -> list[str]:
        return list(self.labels)

    def weights(self, record: Record, where: str) -> dict[str, float]:
        """A row's weights by label, without those whose cells are empty."""
        row = {label: record.get(key) for key, label in self.labels.items()}
        if all(map(cells.is_missing, row.values())):
            return {}
        _check_commas(row, where)
        _check_not_total(record, where)
        filled = {label: cell for label, cell in row.items() if not _is_empty(cell)}
        return {label: _weight(label, cell, where) for label, cell in filled.items()}


def _is_empty(cell: object) -> bool:
    return cells.is_null(cell) or not str(cell).strip()


def _check_not_total(record: Record, where: str) -> None:
    has_title = any(_TOTAL.fullmatch(str(cell)) for cell in record.values())
    if has_title and any((cells.as_number(cell) or 0) > 1 for cell in record.values()):
        raise GuidekitError(f"{where} holds the totals of the other rows; remove it")


def _weight(label: str, cell: object, where: str) -> float:
    number = cells.as_number(cell)
    if number is None or number < 0:
        raise GuidekitError(
            f"{where}: the weight of {brief(label)} must be a number from 0 up, or empty, "
            f"not {brief(cell)}"
        )
    return number


def _check_commas(row: dict[str, object], where: str) -> None:
    """1,234 has a decimal comma only if another cell of its row surely has one."""
    commas = [cell for cell in row.values() if isinstance(cell, str) and "," in cell]
    if commas and all(map(_MAYBE_THOUSANDS.fullmatch, commas)):
        others = [cells.as_number(cell) for cell in row.values() if cell not in commas]
        if any(others) or len(commas) > 1:
            raise GuidekitError(
                f"{where}: the comma in {brief(commas[0])} may mark decimals or thousands; "
                "write the number without it"
            )


@dataclass
class _Tally:
    """What one column holds."""

    numbers: int = 0
    booleans: int = 0
    others: int = 0
    other_texts: set[str] = field(default_factory=set)
    within_one: bool = True
    only_bits: bool = True

    def add(self, cell: object) -> None:
        number = cells.as_number(cell)
        if number is None:
            if not cells.is_missing(cell):
                self.others += 1
                if len(self.other_texts) <= _MOST_PLACEHOLDERS:
                    self.other_texts.add(str(cell)[:100])
            return
        self.numbers += 1
        self.booleans += cells.is_boolean(cell)
        self.within_one &= 0 <= number <= 1
        self.only_bits &= number in (0, 1)

    @property
    def is_numeric(self) -> bool:
        """Stray cells, or placeholders such as "-", are refused later. They lose no column."""
        has_placeholders = self.within_one and len(self.other_texts) <= _MOST_PLACEHOLDERS
        return self.numbers > 0 and (self.numbers >= self.others or has_placeholders)


class NumberColumns:
    """The columns of numbers among some records. `certain` are those that are surely weights."""

    def __init__(self, table: Table, records: Iterable[Record], taken: Sequence[str]) -> None:
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._rows: list[dict[str, float]] = []
        for record in records:
            own = {key: cell for key, cell in record.items() if key not in taken}
            for key, cell in own.items():
                self._tallies[key].add(cell)
            if len(self._rows) < _SUMMED_ROWS:
                self._rows.append({key: cells.as_number(cell) or 0 for key, cell in own.items()})
        numeric = [
            key
            for key, tally in self._tallies.items()
            if tally.is_numeric and not is_bookkeeping(table.columns[key])
        ]
        self.has_rows = bool(self._rows)
        # Beside columns of numbers, one of true and false says something else about the row.
        plain = [key for key in numeric if not self._tallies[key].booleans]
        self.found = plain if len(plain) > 1 else numeric
        self.certain = self._certain() if len(self.found) > 1 else []

    def _certain(self) -> list[str]:
        shares = [key for key in self.found if self._tallies[key].within_one]
        if len(shares) > 1 and self._sum_is(1, shares) and self._rest_is_apart(shares):
            return shares
        if self._sum_is(100, self.found):
            return self.found
        if shares == self.found and not self._some_sum_to_one(shares):
            return shares
        return self.found if self._has_one_total(self.found) else []

    def _totals(self, keys: Sequence[str]) -> list[float]:
        totals = [sum(row.get(key, 0) for key in keys) for row in self._rows]
        return [total for total in totals if total]

    def _sum_is(self, expected: float, keys: Sequence[str]) -> bool:
        """Whether the rows that have any weight sum to this, but for rounding."""
        totals = self._totals(keys)
        return bool(totals) and all(abs(total / expected - 1) < _ROUNDING for total in totals)

    def _rest_is_apart(self, shares: Sequence[str]) -> bool:
        """Another column that is 0 wherever these have weight is likely one more label."""
        weighted = [row for row in self._rows if any(row.get(key) for key in shares)]
        rest = [key for key in self.found if key not in shares]
        return all(any(row.get(key) for row in weighted) for key in rest)

    def _has_one_total(self, keys: Sequence[str]) -> bool:
        """As the votes of a fixed number of raters have."""
        varied = all(len({row.get(key, 0) for row in self._rows}) > 1 for key in keys)
        return len(set(self._totals(keys))) == 1 and (varied or len(self._rows) == 1)

    def _some_sum_to_one(self, keys: Sequence[str]) -> bool:
        """Whether neighbouring columns sum to 1 by themselves, as beside a confidence or a flag."""
        only_bits = all(self._tallies[key].only_bits for key in keys)
        if only_bits and len(self._rows) < _ROWS_TO_TRUST_BITS:
            return False
        spans = [(a, b) for a, b in combinations(range(len(keys) + 1), 2) if b - a > 1]
        for row in self._rows:
            sums = [0, *accumulate(row.get(key, 0) for key in keys)]
            if sums[-1]:
                spans = [(a, b) for a, b in spans if abs(sums[b] - sums[a] - 1) < _ROUNDING]
        return bool(spans)
