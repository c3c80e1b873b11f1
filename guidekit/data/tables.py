"""Open a file or a hub data set as a memory-mapped table, through `datasets`."""

import glob
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from guidekit.support.errors import GuidekitError, brief, listing, reason
from guidekit.support.files import PathLike

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_ENDINGS = (*_SEPARATORS, ".jsonl", ".ndjson", ".json", ".parquet", ".txt")
_MOST_COLUMNS = 1024
_CSV_ADVICE = "the first row names the columns, with commas between them (tabs in a .tsv file)"


class Table:
    """Records by column name. Every cell of a CSV or TSV file is text."""

    def __init__(self, source: str, dataset: Any, *, delimited: bool) -> None:
        self.source, self._dataset, self._delimited = source, dataset, delimited
        header = dataset[0].values() if delimited else dataset.column_names
        self.columns = [str(name or "").strip() for name in header]
        names = [name.casefold() for name in self.columns if name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise GuidekitError(f"{source}: two columns are named {brief(twice[0])}")

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its letter case."""
        return next((column for column in self.columns if column.casefold() == name), None)

    def lacks(self, what: str) -> GuidekitError:
        """The error for a column that is not there."""
        advice = f"; {_CSV_ADVICE}, not semicolons" if self._delimited else ""
        found = listing((brief(column) for column in self.columns), 12)
        return GuidekitError(f"{self.source} has no {what}, only {found}{advice}")

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each record, with its location for error messages."""
        number = 0
        for batch in self._dataset.iter(1000):
            cells = [self._named(column, values) for column, values in batch.items()]
            for record in zip(*cells, strict=True):
                number += 1
                if number > 1 or not self._delimited:
                    where = f"{self.source}, row {number}"
                    yield where, dict(zip(self.columns, record, strict=True))

    def _named(self, column: str, values: list[Any]) -> list[Any]:
        """Parquet files and hub data sets store classes as numbers, with the names apart."""
        names = getattr(self._dataset.features[column], "names", None)
        if names is None:
            return values
        return [None if value is None or value < 0 else names[value] for value in values]


@contextmanager
def open_table(source: PathLike) -> Iterator[Table]:
    """Open a local file, or the train split of a hub data set."""
    path = Path(source)
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    hub_id = ending not in _ENDINGS and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))
    on_hub = bool(hub_id) and not path.parent.exists()
    if not on_hub:
        _check_file(path, ending)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, _quiet() as datasets:
        try:
            if on_hub:
                dataset = datasets.load_dataset(str(source), split="train")
            else:
                dataset = _read(datasets.Dataset, glob.escape(str(path.absolute())), ending, cache)
        except Exception as error:  # each of pandas, Arrow and the hub has its own kinds
            raise _unreadable(str(source), error, ending, on_hub) from None
        try:
            yield Table(str(source), dataset, delimited=ending in _SEPARATORS)
        except UnicodeDecodeError as error:
            raise _unreadable(str(source), error, ending, on_hub) from None


def _check_file(path: Path, ending: str) -> None:
    if not path.is_file():
        raise GuidekitError(
            f"{path} is a folder, not a file" if path.is_dir() else f"no file {path}"
        )
    if ending not in _ENDINGS:
        raise GuidekitError(
            f"{path}: the name must end in one of {listing(_ENDINGS)}, or .gz after"
        )
    if not path.stat().st_size:
        raise GuidekitError(f"{path} has no rows")


def _read(reader: Any, pattern: str, ending: str, cache: str) -> Any:
    if ending in _SEPARATORS:
        # The header is read as a row, so that pandas neither renames columns nor, when a row has
        # a cell too many, shifts them. "007" and "NA" stay as they are.
        return reader.from_csv(
            pattern,
            cache_dir=cache,
            sep=_SEPARATORS[ending],
            header=None,
            converters=dict.fromkeys(range(_MOST_COLUMNS), str),
            keep_default_na=False,
            encoding="utf-8-sig",
            skipinitialspace=True,
        )
    if ending == ".txt":
        return reader.from_text(pattern, cache_dir=cache, encoding="utf-8-sig")
    if ending == ".parquet":
        return reader.from_parquet(pattern, cache_dir=cache)
    return reader.from_json(pattern, cache_dir=cache)


def _unreadable(source: str, error: BaseException, ending: str, on_hub: bool) -> GuidekitError:
    if on_hub:
        return GuidekitError(f"{source} is no file, and the hub did not give it: {reason(error)}")
    error = error.__cause__ or error
    if isinstance(error, UnicodeDecodeError):
        return GuidekitError(f"{source} is not UTF-8 text; save it as UTF-8")
    if isinstance(error, StopIteration) or "no data" in str(error):
        return GuidekitError(f"{source} has no rows")
    advice = f"; {_CSV_ADVICE}, not semicolons" if ending in _SEPARATORS else ""
    return GuidekitError(f"cannot read {source}: {reason(error)}{advice}")


@contextmanager
def _quiet() -> Iterator[Any]:
    """Import `datasets`, and keep its bars and logs from repeating our messages."""
    import datasets

    verbosity, bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if bars:
            datasets.enable_progress_bars()
