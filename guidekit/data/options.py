"""The options of the reader, which every command that reads a table shares."""

import io
import os
import re
from itertools import islice
from pathlib import Path
from typing import Any, Self

from guidekit.plugin.options import Options, option
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.labels import label_names

MOST_LABELS = 1000


class Reading(Options):
    """What a file cannot say of itself. Columns are given by name, or by number from 1."""

    text_column: str | None = option(None, "the column of the text")
    label_column: tuple[str, ...] = option((), "the column of the labels, or one for each label")
    label_names: tuple[str, ...] = option((), "names for class numbers: a file, or a,b,c")
    no_header: bool = option(False, "the first row is data")
    encoding: str | None = option(None, "of a text file that is not UTF-8")
    subset: str | None = option(None, "a data set's config, or a workbook's sheet")
    split: str | None = option(None, "a data set's split")

    def __post_init__(self) -> None:
        if isinstance(self.text_column, int):
            self.text_column = str(self.text_column)
        self.label_column = tuple(str(column) for column in files.as_list(self.label_column))
        self.label_names = tuple(_read_names(self.label_names))
        super().__post_init__()

    def validate(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise GuidekitError(
                f"no encoding {brief(self.encoding)}; the usual ones are cp1252 and utf-16"
            ) from None

    @classmethod
    def take(cls, options: dict[str, Any], where: str) -> Self:
        """Pop the reader's options out of a function's keywords. None stands for the default."""
        taken = {name: options.pop(name, None) for name in cls.describe()}
        given = {name: value for name, value in taken.items() if value is not None}
        return cls.create(given, where)

    @classmethod
    def take_all(cls, options: dict[str, Any], where: str) -> Self:
        """As `take`, for a function that has no other open keywords."""
        reading = cls.take(options, where)
        if options:
            raise GuidekitError(f"{where}: no option {brief(next(iter(options)))}")
        return reading

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: value for name, value in self.values().items() if value}


def _read_names(given: Any) -> list[str]:
    if isinstance(given, str | os.PathLike):
        given = os.fspath(given)
        is_file = "," not in given or os.path.isfile(given)  # noqa: PTH113 (Path fails on long lists)
        names = _names_in_file(Path(given).expanduser()) if is_file else given.split(",")
    else:
        names = files.as_list(given)
    if len(names) > MOST_LABELS:
        raise GuidekitError(f"label_names is over the limit of {MOST_LABELS:,} labels")
    return label_names(names, "label_names")


def _names_in_file(path: Path) -> list[str]:
    """One name a line, or a number, a tab and a name, as in TweetEval's mapping.txt."""
    with files.reading(path), files.open_text(path) as pieces:
        filled = (line.strip() for line in files.whole_lines(pieces, path) if line.strip())
        lines = list(islice(filled, MOST_LABELS + 1))
    if not lines:
        raise GuidekitError(f"{path} has no label names")
    names = [line.removeprefix(f"{number}\t") for number, line in enumerate(lines)]
    if any(re.match(r"\d+\t", name) for name in names):
        raise GuidekitError(f"{path}: the names must be numbered in order, from 0")
    return names
