"""Labels in one column: class names or numbers, lists, vectors, or weights by name."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from guidekit.data import cells
from guidekit.data.names import USUAL
from guidekit.data.table import Record, Records, Table
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.labels import checked_weights, label_key

_JOINER = re.compile("[,;|]")
_FRACTION = re.compile(r"-?\d*\.\d+(e-?\d+)?")
_REST_OF_A_TEXT = re.compile(r"( +\S+|\d{3}) +\S")
_MOST_DISTINCT_CELLS = 10_000


class ClassColumn:
    """`names` stand for the class numbers. `rows` show whether lists of numbers are vectors."""

    def __init__(self, table: Table, key: str, names: Sequence[str], rows: Records) -> None:
        self.key, self.keys = key, [key]
        self.names = names or table.class_names.get(key, ())
        self._named = {label_key(name): name for name in self.names}
        self._vector_length = 0 if key in table.class_names else self._find_vector_length(rows)

    def _find_vector_length(self, rows: Records) -> int:
        """`[0, 1]` is a vector or two class numbers. Only vectors all have one length."""
        length, only_bits, has_fraction = 0, True, False
        for where, record in rows:
            value = cells.unpacked(record.get(self.key), where)
            if value == [] or cells.is_missing(value):
                continue
            if not cells.is_numbers(value):
                return len(self.names)
            if length not in (0, len(value)):
                return 0
            length = len(value)
            only_bits &= set(value) <= {0, 1}
            has_fraction |= any(number % 1 for number in value)
        return length if only_bits or has_fraction else len(self.names)

    def weights(self, record: Record, where: str) -> dict[str, float]:
        """A row's weights by label, as they were written. With no label, there are none."""
        cell = record.get(self.key)
        if isinstance(cell, str) and label_key(cell) in self._named:
            return {self._named[label_key(cell)]: 1.0}
        if cells.is_missing(cell):
            return {}
        value = cells.unpacked(cell, where)
        if isinstance(value, Mapping):
            return self._by_name(value, where)
        if cells.is_numbers(value) and len(value) > 1:
            if len(value) == self._vector_length:
                return self._by_position(value, where)
            if len(set(value)) < len(value) and len(self.names) in (0, len(value)):
                raise GuidekitError(
                    f"{where}: {brief(value)} may be weights or class numbers; give --label-names, "
                    "and for weights, one for each name in every row"
                )
        if isinstance(value, str):
            value = _JOINER.split(value)
        items = value if isinstance(value, list) else [value]
        return {self._name(item, where): 1.0 for item in items if not self._is_missing(item)}

    def _is_missing(self, item: Any) -> bool:
        is_withheld = bool(self.names) and cells.as_number(item) == -1  # as in test splits
        return (is_withheld or cells.is_missing(item)) and label_key(str(item)) not in self._named

    def _name(self, item: Any, where: str) -> str:
        name = cells.class_name(item, where)
        if not self.names:
            if _FRACTION.fullmatch(name):
                raise GuidekitError(
                    f"{where}: {name} is no class; for weights, give --label-column once for "
                    "each label's column, and for a class of that name, give --label-names"
                )
            return name
        if isinstance(item, str) and label_key(name) in self._named:
            return self._named[label_key(name)]
        number = cells.as_number(name)
        if number is not None and number in range(len(self.names)):
            return self.names[int(number)]
        raise GuidekitError(
            f"{where}: the label {brief(name)} is neither a number from 0 to "
            f"{len(self.names) - 1} nor one of the label names: {listing(self.names)}"
        )

    def _by_name(self, weights: Mapping[Any, Any], where: str) -> dict[str, float]:
        numbers = {}
        for label, weight in weights.items():
            name = self._name(label, where) if self.names else cells.class_name(str(label), where)
            if not name:
                raise GuidekitError(f"{where}: a weight has no label name")
            number = cells.as_number(weight) if isinstance(weight, str) else None
            numbers[name] = weight if number is None else number
        return checked_weights(numbers, where)

    def _by_position(self, vector: list[float], where: str) -> dict[str, float]:
        names = self.names or [str(place) for place in range(len(vector))]
        if len(vector) != len(names):
            raise GuidekitError(
                f"{where}: the vector has {len(vector)} weights, for {len(names)} labels"
            )
        return checked_weights(dict(zip(names, vector, strict=True)), where)


def check_classes(table: Table, column: ClassColumn, rows: Records) -> None:
    """Refuse what only looks like a class. In a corpus, it would become a label of the model."""
    counts: Counter[str] = Counter()
    first_seen: dict[str, str] = {}
    for where, record in rows:
        cell = cells.unpacked(record.get(column.key), where)
        if isinstance(cell, str) and len(counts) < _MOST_DISTINCT_CELLS:
            counts[cell] += 1
            first_seen.setdefault(cell, where)

    header = table.columns[column.key]
    is_a_class = label_key(header) in map(label_key, counts)
    if table.layout == "header" and column.key not in USUAL and is_a_class:
        raise GuidekitError(
            f"{table.source}: the first row's {brief(header)} is a label in other rows; "
            "if that row is data, give --no-header"
        )
    if column.names:
        return

    # `a, b` is two labels only if some part of such a cell is seen in another.
    parts = {cell: frozenset(map(label_key, _JOINER.split(cell))) for cell in counts}
    cells_with = Counter(part for own in set(parts.values()) for part in own)
    joins = any(cells_with[part] > 1 for own in parts.values() if len(own) > 1 for part in own)
    may_be_shifted = table.layout != "typed" and not all(cell.startswith(" ") for cell in counts)
    for cell, where in first_seen.items():
        if may_be_shifted and counts[cell] == 1 and _REST_OF_A_TEXT.match(cell):
            raise GuidekitError(
                f"{where}: the label {brief(cell)} looks like the end of the text; "
                "put that text in double quotes, or list the labels with --label-names"
            )
        if not joins and re.search("[,;|] ", cell.strip()):
            raise GuidekitError(
                f"{where}: {brief(cell)} may be one label or several; "
                "list the labels with --label-names, in a file if a name holds a comma"
            )
