"""The error that stands for a user's mistake, and helpers that word it."""

import os
import traceback
from collections.abc import Iterable
from pathlib import Path


class GuidekitError(Exception):
    """A fault in the input, with a one-line message that names the cause."""


def listing(names: Iterable[object], most: int = 40) -> str:
    """Names for a message, cut short when there are very many."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest if words else "(none)"


def brief(value: object, most: int = 60) -> str:
    """A value's repr, short enough for a message."""
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def reason(error: BaseException) -> str:
    """The first line of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def crash(error: BaseException) -> str:
    """What went wrong in a plugin's code, and at which of its lines."""
    if isinstance(error, GuidekitError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    ours = (f"{Path(__file__).parents[1]}{os.sep}", "<")
    theirs = [
        f for f in frames if not f.filename.startswith(ours) and "importlib" not in f.filename
    ]
    same_file = [frame for frame in theirs if frame.filename == theirs[0].filename]
    place = f" ({Path(same_file[-1].filename).name}, line {same_file[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {reason(error)}{place}"


def out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on a GPU, and on a CPU only a message."""
    named = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return named or isinstance(error, MemoryError)
