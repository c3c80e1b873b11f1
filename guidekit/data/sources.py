"""Open a file or a hub data set as a table, whatever its format."""

import os
import re
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, islice, repeat
from pathlib import Path

from guidekit.data.formats import arrow
from guidekit.data.formats.delimited import delimited_table
from guidekit.data.formats.json_records import json_table
from guidekit.data.options import ReadOptions
from guidekit.data.table import Table, no_rows
from guidekit.support import files
from guidekit.support.errors import GuidekitError, listing

_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
_ENDINGS = (".csv", ".tsv", ".tab", *_JSON_ENDINGS, ".txt", ".xlsx", ".parquet")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')


class Source:
    """A file or a data set. Each `open` reads it from the start."""

    def __init__(self, name: files.PathLike, reading: ReadOptions) -> None:
        self.name, self._reading = os.fspath(name), reading
        self._path = Path(name).expanduser()
        self._ending = Path(self._path.name.lower().removesuffix(".gz")).suffix
        self._dataset = None
        if self._is_dataset():
            self._dataset = arrow.load_dataset(self.name, reading)
        elif self._path.is_dir():
            raise GuidekitError(f"{name} is a folder, not a file; for a data set, give --split")
        elif reading.split or (reading.subset and self._ending != ".xlsx"):
            flag = "--split" if reading.split else "--subset"
            raise GuidekitError(f"{flag} chooses a part of a data set, and {name} is one file")

    def _is_dataset(self) -> bool:
        if self._path.is_dir():
            return bool(self._reading.subset or self._reading.split)
        is_hub_id = self._ending not in _ENDINGS and _HUB_ID.fullmatch(self.name)
        return bool(is_hub_id) and not self._path.parent.exists()

    def check_is_stored(self) -> None:
        """Refuse a source that cannot be read twice, such as a pipe, or is of an unknown kind."""
        if self._dataset is not None:
            return
        if not self._path.is_file():
            raise GuidekitError(f"no file {self.name}")
        if self._ending not in _ENDINGS:
            raise GuidekitError(
                f"{self.name}: the name must end in one of {listing(_ENDINGS)}, or .gz after"
            )

    def open(self) -> AbstractContextManager[Table]:
        if self._dataset is not None:
            return nullcontext(arrow.dataset_table(self.name, self._dataset))
        if self._ending == ".parquet":
            return arrow.open_parquet(self.name, self._path)
        if self._ending == ".xlsx":
            from guidekit.data.formats.workbook import open_workbook

            return open_workbook(self.name, self._path, self._reading)
        return self._open_text()

    @contextmanager
    def _open_text(self) -> Iterator[Table]:
        pieces = self._decoded()
        try:
            yield self._text_table(pieces)
        finally:
            pieces.close()

    def _text_table(self, pieces: Iterator[str]) -> Table:
        """JSON is known by its start too, since pipes and samples may have any name."""
        blank_lines, first = 0, next(pieces, "").removeprefix("\ufeff")
        while first.isspace():
            blank_lines, first = blank_lines + 1, next(pieces, "")
        if not first:
            raise no_rows(self.name)
        head = [first, *islice(pieces, 2)]
        # UTF-16 with no byte order mark may pass for UTF-8. It has a NUL at every line's end.
        if "".join(head).count("\0") >= max(len(head) - 1, 1):
            raise self._wrong_encoding()
        pieces = chain(repeat("\n", blank_lines), head, pieces)
        is_list_of_strings = first.startswith('["') and not self._ending and len(head) == 1
        if self._ending in _JSON_ENDINGS or _JSON_START.match(first) or is_list_of_strings:
            return json_table(self.name, pieces, first)
        lines = files.whole_lines(pieces, self.name)
        return delimited_table(self.name, lines, self._ending, self._reading)

    def _decoded(self) -> Generator[str, None, None]:
        encoding = self._reading.encoding
        with files.reading(self.name), files.open_text(self._path, encoding) as pieces:
            try:
                yield from pieces
            except UnicodeError:
                raise self._wrong_encoding() from None

    def _wrong_encoding(self) -> GuidekitError:
        return GuidekitError(
            f"{self.name} is not {self._reading.encoding or 'UTF-8'} text; name its encoding with "
            "--encoding, such as cp1252, utf-16, or utf-16-le if it has no byte order mark"
        )
