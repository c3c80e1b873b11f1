"""Labels that are held in one column: class names or numbers, lists, vectors, or weights by name.

Some cells can be read in two ways: `[0, 1]` is a vector or two class numbers, and `a, b` is two
labels or one. The whole column decides, in `survey_classes`.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from guidekit.data import cells
from guidekit.data.names import USUAL
from guidekit.data.options import MOST_LABELS
from guidekit.data.table import Record, Table
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.labels import checked_weights, label_key

_JOINER = re.compile("[,;|]")
_FRACTION = re.compile(r"-?\d*\.\d+(e-?\d+)?")
_MOST_SURVEYED = 10 * MOST_LABELS


@dataclass(frozen=True)
class ClassColumn:
    """`names` stand for the class numbers. With a `vector_length`, lists of numbers are vectors."""

    key: str
    names: Sequence[str] = ()
    vector_length: int | None = None

    @property
    def keys(self) -> list[str]:
        return [self.key]

    @cached_property
    def _named(self) -> dict[str, str]:
        return {label_key(name): name for name in self.names}

    def weights(self, record: Record, where: str) -> dict[str, float]:
        """A row's weights by label. They are empty, or all 0, if it has no label."""
        cell = record.get(self.key)
        if isinstance(cell, str) and label_key(cell) in self._named:
            return {self._named[label_key(cell)]: 1.0}
        if cells.is_missing(cell):
            return {}
        value = cells.unpacked(cell, where)
        if isinstance(value, Mapping):
            return self._by_name(value, where)
        if self.vector_length and is_numbers(value):
            return self._by_position(value, where)
        if isinstance(value, str):
            value = _JOINER.split(value)
        items = value if isinstance(value, list) else [value]
        return {self._name(item, where): 1.0 for item in items if not self._is_missing(item)}

    def _is_missing(self, item: Any) -> bool:
        if label_key(str(item)) in self._named:
            return False
        is_withheld = bool(self.names) and cells.as_number(item) == -1  # as in test splits
        return is_withheld or cells.is_missing(item)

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
            number = cells.as_number(weight) if isinstance(weight, str) else None
            numbers[self._weight_name(label, where)] = weight if number is None else number
        return checked_weights(numbers, where)

    def _weight_name(self, label: Any, where: str) -> str:
        if self.names:
            return self._name(label, where)
        if isinstance(label, str) and label.isascii() and label.strip():
            return label  # the usual case, millions of times in a file of targets
        if name := cells.class_name(str(label), where):
            return name
        raise GuidekitError(f"{where}: a weight has no label name")

    def _by_position(self, vector: list[float], where: str) -> dict[str, float]:
        names = self.names or [str(place) for place in range(self.vector_length or 0)]
        if len(vector) != len(names):
            raise GuidekitError(
                f"{where}: the vector has {len(vector)} weights, for {len(names)} labels"
            )
        return checked_weights(dict(zip(names, vector, strict=True)), where)


def is_numbers(value: Any) -> bool:
    """Whether a value is a list of numbers."""
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(item, int | float) for item in value)


def survey_classes(table: Table, key: str, names: Sequence[str]) -> ClassColumn:
    """Read the table through, to settle how the cells of a column are meant."""
    if key in table.class_names:
        return ClassColumn(key, names or table.class_names[key])
    keys = list(table.columns)
    next_key = dict(pairwise(keys)).get(key, "")
    lists, texts = _NumberLists(), _ClassTexts()
    for where, record in table:
        value = cells.unpacked(record.get(key), where)
        if is_numbers(value):
            lists.add(value, where)
        elif isinstance(value, str) and not cells.is_missing(value):
            texts.add(value, str(record.get(next_key, "")), where)
    if not names:
        if table.layout != "typed":
            texts.check_not_shifted()
        texts.check_joined()
    header = label_key(table.columns[key])
    if table.layout == "header" and key not in USUAL and texts.counts[header]:
        raise GuidekitError(
            f"{table.source}: the first row's {brief(table.columns[key])} is a label in other "
            "rows; if that row is data, give --no-header"
        )
    return ClassColumn(key, names, lists.vector_length(names))


class _NumberLists:
    """What a column's lists of numbers have in common."""

    def __init__(self) -> None:
        self.lengths: Counter[int] = Counter()
        self.only_bits, self.has_fraction = True, False
        self.first_repeat: str | None = None

    def add(self, numbers: list[float], where: str) -> None:
        self.lengths[len(numbers)] += 1
        self.only_bits &= set(numbers) <= {0, 1}
        self.has_fraction |= any(number % 1 for number in numbers)
        if self.first_repeat is None and len(set(numbers)) < len(numbers):
            self.first_repeat = f"{where}: {brief(numbers)}"

    def vector_length(self, names: Sequence[str]) -> int | None:
        """The length of the vectors, or None if the lists hold class numbers."""
        if not self.lengths:
            return None
        length = self.lengths.most_common(1)[0][0]
        one_length = len(self.lengths) == 1 and length > 1
        if self.has_fraction or (self.only_bits and (one_length or self.first_repeat)):
            return length
        if one_length and names:
            return length if length == len(names) else None
        if one_length and self.first_repeat:
            raise GuidekitError(
                f"{self.first_repeat} may be a weight for each label, or class numbers; "
                "give --label-names, whose count settles it"
            )
        return None


@dataclass(frozen=True)
class _Sighting:
    """The first cell that held a class, and the cell to its right."""

    cell: str
    next_cell: str
    where: str


class _ClassTexts:
    """The distinct texts of a class column."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, _Sighting] = {}

    def add(self, cell: str, next_cell: str, where: str) -> None:
        key = label_key(cell)
        if key not in self.first and len(self.first) < _MOST_SURVEYED:
            self.first[key] = _Sighting(cell[:200], next_cell[:200], where)
        if key in self.first:
            self.counts[key] += 1

    def check_not_shifted(self) -> None:
        """An unquoted separator pushes the end of a text into the label's column."""
        before_class = {k for k, s in self.first.items() if label_key(s.next_cell) in self.first}
        padded = {key for key, seen in self.first.items() if seen.cell.startswith(" ")}
        for key, seen in self.first.items():
            pushed_label = key in before_class and len(before_class) < len(self.first)
            is_padded_alone = key in padded and len(padded) < len(self.first)
            is_phrase = " " in key
            is_rest_of_text = (pushed_label and (is_phrase or key in padded)) or (
                is_padded_alone and is_phrase
            )
            if self.counts[key] == 1 and is_rest_of_text:
                raise GuidekitError(
                    f"{seen.where}: the label {brief(seen.cell)} looks like the end of the text; "
                    "put that text in double quotes, or list the labels with --label-names"
                )

    def check_joined(self) -> None:
        """`a, b` is taken for two labels only if some part of such a cell is seen in another."""
        parts = {key: {part.strip() for part in _JOINER.split(key)} for key in self.first}
        cells_with = Counter(part for own in parts.values() for part in own)
        joined = [key for key, own in parts.items() if len(own) > 1]
        if any(cells_with[part] > 1 for key in joined for part in parts[key]):
            return
        if spaced := [self.first[key] for key in joined if re.search("[,;|] ", key)]:
            raise GuidekitError(
                f"{spaced[0].where}: {brief(spaced[0].cell)} may be one label or several; "
                "list the labels with --label-names, in a file if a name holds a comma"
            )
