"""The header that says what a stored thing is, and which version of the format it has."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from guidekit.support.errors import GuidekitError, reason
from guidekit.support.files import PathLike, read_json, write_text

FORMAT_VERSION = 1


def write_header(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Write the JSON file that marks a folder as complete. It goes last."""
    fields = {"format_version": FORMAT_VERSION, "kind": kind, **content}
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    write_text(path, "{\n" + lines + "\n}\n")


def read_header(path: Path, kind: str) -> dict[str, Any]:
    return check_header(read_json(path), kind, path)


def check_header(header: Any, kind: str, path: Path) -> dict[str, Any]:
    """Refuse what another program wrote, another kind of thing, or a newer format."""
    if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
        raise GuidekitError(f"{path} has no format_version, so it is no guidekit {kind}")
    if header["format_version"] > FORMAT_VERSION:
        raise GuidekitError(
            f"{path} has format_version {header['format_version']}, and this guidekit reads "
            f"up to {FORMAT_VERSION}; upgrade guidekit"
        )
    if header.get("kind") != kind:
        raise GuidekitError(f"{path} describes a {header.get('kind')}, not a {kind}")
    return header


@contextmanager
def parsing(path: PathLike) -> Iterator[None]:
    """Report whatever a library raises inside the block as damage to `path`."""
    try:
        yield
    except GuidekitError:
        raise
    except Exception as error:  # tokenizers and safetensors raise nothing narrower
        cause = f"{error} is missing" if isinstance(error, KeyError) else reason(error)
        raise GuidekitError(f"{path} is damaged: {cause}") from None
