"""Read targets, contexts and texts in one pass, so that a pipe or a huge file will do."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from guidekit.data import cells, choosing, names
from guidekit.data.classes import ClassColumn, is_numbers
from guidekit.data.counts import LabelCounts
from guidekit.data.options import Reading
from guidekit.data.sources import Source
from guidekit.data.table import Record, Table
from guidekit.data.weights import NumberColumns, WeightColumns
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.files import PathLike

Target = str | Mapping[str, float]
_ROWS_AHEAD = 200
_log = logging.getLogger(__name__)


def read_targets(source: PathLike, reading: Reading) -> Iterator[tuple[str, Target]]:
    """Each row's location, and its target: a label's name, or weights by name."""
    with Source(source, reading).open() as table:
        targets = Targets(table, reading, texts=[])
        for where, record in table:
            target = targets.read(record, where)
            if target is None:
                raise targets.missing(where)
            yield where, target
        targets.report()


def read_contexts(source: PathLike, reading: Reading) -> Iterator[tuple[str, str]]:
    """Each row's location, and its `context` as it was typed. `text_column` names another."""
    with Source(source, reading).open() as table:
        if reading.text_column:
            key: str | None = table.column(reading.text_column, "--text-column")
        else:
            key = choosing.first_of(table, ["context"]) or choosing.sole_column(table)
        if key is None:
            raise table.lacks("context column", "--text-column")
        for where, record in table:
            context = cells.checked_text(record.get(key), where)
            if not context.strip():
                raise GuidekitError(f"{where}: the context is empty")
            yield where, context


def read_texts(source: PathLike, reading: Reading) -> Iterator[tuple[str, str]]:
    """Each row's location, and its text as it was typed, which may be empty."""
    with Source(source, reading).open() as table:
        keys = choosing.text_columns(table, reading)
        for where, record in table:
            parts = [cells.checked_text(record.get(key), where) for key in keys]
            yield where, " ".join(filter(None, parts))


def texts_and_targets(
    table: Table, reading: Reading
) -> Iterator[tuple[str, str, Target | None, Record]]:
    """Each row's location, text, target and cells. Either every row has a target, or none has.

    Texts and weights are as they were written, since the judge decides what the weights mean.
    """
    keys = choosing.text_columns(table, reading)
    targets = Targets(table, reading, keys)
    first_without = None
    for where, record in table:
        if all(record.get(key) is None for key in keys):
            raise GuidekitError(f"{where}: the field {table.names(keys[:1])} is missing")
        parts = [cells.checked_text(record.get(key), where) for key in keys]
        target = targets.read(record, where)
        if target is None:
            first_without = first_without or where
        if first_without and targets.any_read:
            raise targets.missing(first_without)
        yield where, " ".join(filter(None, parts)), target, record
    targets.report()


class Targets:
    """Reads the targets of a table's rows, and counts them. `texts` are the text's columns."""

    def __init__(self, table: Table, reading: Reading, texts: list[str]) -> None:
        self._table, self._reading, self._texts = table, reading, texts
        self._counts = LabelCounts()
        self.any_read = False
        self._unwanted = reading.label_column == ("none",) and "none" not in table.columns
        self._column = self._named_column()
        if self._column is None and not self._unwanted:
            self._numbers = NumberColumns(table, table.peek(_ROWS_AHEAD), texts)
            self._column = self._named_column()  # later JSON objects may have brought the key
            if self._column is None and len(self._numbers.found) > 1:
                if not self._numbers.certain or table.layout == "no header":
                    error = choosing.no_labels(table, self._numbers, "target column")
                    hint = "; for no targets, give --label-column none" if texts else ""
                    raise GuidekitError(f"{error}{hint}")
                self._column = choosing.weight_columns(table, self._numbers.certain, reading)

    def _named_column(self) -> ClassColumn | WeightColumns | None:
        table, reading = self._table, self._reading
        if self._unwanted:
            return None
        given = choosing.given_label_columns(table, reading)
        if len(given) > 1:
            return choosing.weight_columns(table, given, reading)
        key = given[0] if given else choosing.first_of(table, ["target", "labels", "label"])
        key = key or choosing.only_one(table, names.CLASS, "targets", "--label-column")
        if key is None and not self._texts:
            key = choosing.sole_column(table)
        if key is None:
            return None
        return ClassColumn(key, reading.label_names or table.class_names.get(key, ()))

    def read(self, record: Record, where: str) -> Target | None:
        """A row's target, or None if it has none."""
        column = self._column = self._column or self._named_column()
        if column is None:
            return None
        if isinstance(column, ClassColumn):
            target = self._in_cell(column, record, where)
        else:
            target = column.weights(record, where)
        if not target:
            return None
        if not self.any_read:
            self.any_read = True
            _log.info("%s", choosing.describe(self._table, self._texts, column.keys, "targets"))
        self._counts.add(target)
        return target

    def _in_cell(self, column: ClassColumn, record: Record, where: str) -> Target:
        value = cells.unpacked(record.get(column.key), where)
        if isinstance(value, str) and not column.names:
            # It stays whole, since only the model's labels show whether `a,b` is one name.
            return "" if cells.is_missing(value) else cells.class_name(value, where)
        if is_numbers(value) and len(value) > 1:
            if not column.names:
                raise GuidekitError(
                    f"{where}: expected label names, not {brief(value)}; give --label-names"
                )
            if len(value) == len(column.names) and column.key not in self._table.class_names:
                column = replace(column, vector_length=len(value))
        weights = column.weights(record, where)
        is_bare_name = len(weights) == 1 and not isinstance(value, Mapping)
        return next(iter(weights)) if is_bare_name else weights

    def missing(self, where: str) -> GuidekitError:
        """The error for a row with no target."""
        if self._column is None:
            return self._table.lacks("target column", "--label-column")
        field = self._table.names(self._column.keys[:1])
        return GuidekitError(f"{where}: the field {field} is missing")

    def report(self) -> None:
        if self.any_read:
            _log.info("%s: rows by label: %s", self._table.source, self._counts)
        elif self._texts:
            _log.info("%s; no targets", choosing.describe(self._table, self._texts, [], ""))
