"""Parquet files, through `pyarrow`, and data sets, through `datasets`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from guidekit.data.names import column_key
from guidekit.data.options import ReadOptions
from guidekit.data.table import Records, Table, keyed_columns
from guidekit.support.errors import GuidekitError, reason
from guidekit.support.formats import parsing

_BATCH_ROWS = 1000


@contextmanager
def open_parquet(source: str, path: Path) -> Iterator[Table]:
    from pyarrow import parquet

    with path.open("rb") as stream:
        with parsing(source):
            file = parquet.ParquetFile(stream)
            stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = stored.get("info", {}).get("features", {})
        yield _table(source, file.schema_arrow.names, features, file.iter_batches(_BATCH_ROWS))


def dataset_table(source: str, dataset: Any) -> Table:
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return _table(source, dataset.column_names, dataset.features.to_dict(), batches)


def load_dataset(source: str, reading: ReadOptions) -> Any:
    """One split of `owner/name`, of `owner/name@revision`, or of a folder with a copy of one."""
    name, _, revision = (source, "", "") if Path(source).is_dir() else source.partition("@")
    with _quiet() as datasets:
        try:
            return datasets.load_dataset(
                name, name=reading.subset, split=reading.split or "train", revision=revision or None
            )
        except ValueError as error:  # its first two lines list the subsets, or the splits
            cause = " ".join(str(error).splitlines()[:2])[:1000]
            raise GuidekitError(
                f"cannot read {source}: {cause} (--subset and --split choose a part)"
            ) from None
        except Exception as error:  # Arrow, the hub and the network have their own kinds
            raise GuidekitError(
                f"{source} is no file, and the hub did not give it: {reason(error)}"
            ) from None


def _table(
    source: str, names: list[str], features: dict[str, Any], batches: Iterable[Any]
) -> Table:
    columns = keyed_columns(names, source)
    class_names = {
        column_key(name): classes
        for name, feature in features.items()
        if (classes := _class_names(feature))
    }
    return Table(source, columns, _records(source, list(columns), batches), "typed", class_names)


def _class_names(feature: Any) -> list[str] | None:
    """The names of a stored `ClassLabel`, or of a list of them."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if "feature" in feature:
        return _class_names(feature["feature"])
    return feature.get("names") if feature.get("_type") == "ClassLabel" else None


def _records(source: str, keys: list[str], batches: Iterable[Any]) -> Records:
    number = 0
    with parsing(source):
        for batch in batches:
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                number += 1
                yield f"{source}, row {number}", dict(zip(keys, cells, strict=True))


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
