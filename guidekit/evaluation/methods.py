"""A method of a comparison, read from what a user types: a plugin, and flags of `sample`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guidekit.evaluation.shared import NOT_FOR_SAMPLE, Shared
from guidekit.plugin.options import Options
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.terminal import printable

METHOD_ONLY = ("guidance", "scale", "schedule", "mask_last", "judge", "labels")
_SAME_FOR_ALL = (
    *("n", "per_input", "unit", "seed", "targets"),
    *("batch_size", "compile", "cuda_graphs", "device"),
)
METHOD_FLAGS = (
    *METHOD_ONLY,
    *(name for name in Shared.describe() if name not in _SAME_FOR_ALL + NOT_FOR_SAMPLE),
)
_WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*')+|(["'])""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_FILE_NAME = re.compile(r"(?<==)[\w./-]+\.\w+(?=[,\s]|$)")
_PLUGIN_WITH_OPTIONS = re.compile(r"(--[\w-]+=)?[\w+-]+:\w+=")


@dataclass(frozen=True)
class Method:
    """`arguments` are for `sample`. With no `scales`, the method runs at its own."""

    name: str
    arguments: dict[str, Any]
    scales: tuple[float, ...] = ()
    typed: str = ""
    is_baseline: bool = False

    def replaces(self, old: "Method") -> bool:
        """A method takes the place of one of its name, unless it only brings other scales."""
        return self.name == old.name and (self.typed != old.typed or self.scales == old.scales)


class _Entry(Options):
    method: str
    name: str | None = None
    scales: tuple[float, ...] = ()


def read_method(given: Any, scales: list[Any], where: str) -> Method:
    table = given if isinstance(given, Mapping) else {"method": given}
    entry = _Entry.create({"scales": scales, **table}, where)
    where = f"the method {brief(entry.method)}"
    words = _words(entry.method, where)
    if not (words and words[0].startswith("-")):
        words.insert(0, "--guidance")
    name = printable(entry.name or entry.method)
    return Method(name, _arguments(words, where), tuple(dict.fromkeys(entry.scales)), entry.method)


def with_files_located(given: Any, folder: Path) -> Any:
    """A spec file's method, with the path of each file that it names and that lies beside it."""
    table = given if isinstance(given, Mapping) else {"method": given}
    if not isinstance(typed := table.get("method"), str):
        return given

    def located(found: re.Match[str]) -> str:
        path = folder / found[0]
        is_beside = os.path.isfile(path) and str(path) != found[0]  # noqa: PTH113 (it never raises)
        return f'"{path}"' if is_beside else found[0]

    return {"name": typed, **table, "method": _FILE_NAME.sub(located, typed)}


def _words(method: str, where: str) -> list[str]:
    """As a shell splits, but a backslash stays, as in a Windows path.

    Quotes inside a plugin's options stay too, since there they protect commas.
    """
    words = []
    for found in _WORD.finditer(method):
        if found[1]:
            raise GuidekitError(f"{where}: a quotation mark is not closed")
        if _PLUGIN_WITH_OPTIONS.match(found[0]):
            words.append(found[0])
        else:
            words.append(_QUOTED.sub(lambda quoted: quoted[1] or quoted[2] or "", found[0]))
    return words


def _arguments(words: list[str], where: str) -> dict[str, Any]:
    """Flags and their values, as arguments of `sample`."""
    names = {"--" + name.replace("_", "-"): name for name in METHOD_FLAGS}
    arguments: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        flag, equals, attached = word.partition("=")
        if flag not in names:
            raise GuidekitError(
                f"{where}: expected a flag, not {brief(word)}; flags: {listing(names)}"
            )
        name = names[flag]
        if name == "trust_remote_code":
            if equals:
                raise GuidekitError(f"{where}: {flag} takes no value")
            arguments[name] = True
        elif (value := attached if equals else next(remaining, None)) is None:
            raise GuidekitError(f"{where}: {flag} needs a value")
        else:
            arguments[name] = [*arguments.get(name, []), value] if name == "guidance" else value
    return arguments
