"""Read files with clear errors, and write them whole or not at all."""

import gzip
import json
import os
import tomllib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from guidekit.support.errors import GuidekitError, brief, reason

PathLike = str | os.PathLike[str]


def as_list(one_or_many: Any) -> list[Any]:
    """Let an argument be one path or name, or several."""
    many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str | Mapping)
    return list(one_or_many) if many else [one_or_many]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block ends well."""
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Stream lines into a file, gzipped if its name ends in .gz."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        _only_writer(path),
        replacing(path) as scratch,
        opener(scratch, "wt", encoding="utf-8") as file,
    ):
        file.writelines(lines)


@contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    """Lock a file that takes long to write, and leave no lock file behind."""
    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    with locked(lock, path):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows it is open, and its release removes it
                lock.unlink()


def json_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record) + "\n"


def read_json_lines(path: PathLike) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its location for error messages."""
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            where = f"{path}, row {number}"
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise GuidekitError(
                    f"{where}: expected one JSON object a line ({reason(error)})"
                ) from None
            if not isinstance(record, dict):
                raise GuidekitError(f"{where}: expected a JSON object, not {brief(record)}")
            yield where, record


def read_toml(path: PathLike) -> dict[str, Any]:
    with reading(path):
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))


def check_output_file(path: PathLike, inputs: Iterable[PathLike], field: str) -> Path:
    """Refuse, before any work, an output that cannot be written or would destroy something."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise GuidekitError(f"{path} is not a plain file; give a file name for the output")
    if path.exists() and any(Path(other).exists() and path.samefile(other) for other in inputs):
        raise GuidekitError(f"{path} is also an input; give another name for the output")
    check_parent(path)
    _check_replaceable(path, field)
    return path


def _check_replaceable(path: Path, field: str) -> None:
    """An output may replace an earlier one, whose rows have `field`, but no other file."""
    if path.exists() and path.stat().st_size:
        with suppress(GuidekitError, StopIteration):
            if field in next(read_json_lines(path))[1]:
                return
        raise GuidekitError(
            f"{path} exists and is no earlier output; remove it, or give another name"
        )


def check_parent(path: Path) -> None:
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise GuidekitError(f"cannot write {path}: {parent} is not a folder open to writing")


@contextmanager
def locked(lock: Path, what: Path) -> Iterator[None]:
    """Hold `lock` while `what` is written, or refuse if another run does."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout:
        raise GuidekitError(f"another run is writing {what}; wait, or write elsewhere") from None
    with held:
        yield


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise GuidekitError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or reason(error)
        raise GuidekitError(f"cannot read {path}: {cause}") from None
