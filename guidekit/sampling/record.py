"""The arguments that a row records. With them `sample` makes its texts again, or says why not."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from guidekit.models.judges.base import Judge
from guidekit.models.model import Model
from guidekit.plugin.base import Plugin
from guidekit.plugin.digests import code_digest
from guidekit.plugin.registry import Registry
from guidekit.support.errors import GuidekitError

_UNRECORDED = "unrecorded"
_REVISION = "revision "
_MOST_ITEMS = 32  # every row repeats the arguments, so a longer list is left out


def unrecorded(what: str, remedy: str) -> dict[str, str]:
    """Stands for an argument that JSON cannot hold. `sample` refuses it in these words."""
    return {_UNRECORDED: f"{what}; {remedy}"}


def refuse_unrecorded(*arguments: Any) -> None:
    for argument in arguments:
        if isinstance(argument, Mapping) and isinstance(argument.get(_UNRECORDED), str):
            raise GuidekitError(f"these texts were made with {argument[_UNRECORDED]}")


def recorded_plugin(plugin: Plugin, registry: Registry) -> dict[str, Any]:
    if type(plugin) not in registry.origins:
        kind = type(plugin).__name__
        return unrecorded(f"an instance of {kind}, which no plugin file lists", "give it again")
    return {"name": plugin.name, **plugin.values()}


def recorded_rows(source: Any, field: str) -> Any:
    """A file of inputs by its name, or a short list as it is."""
    if source is None:
        return None
    if isinstance(source, str | PathLike):
        if not _is_stream(source):
            return fspath(source)
    elif isinstance(source, Sequence) and len(source) <= _MOST_ITEMS:
        if field == "prompt":
            return json.loads(json.dumps(list(source), default=str))
        return [_plain(item) for item in source]
    argument, key = ("text", "source") if field == "text" else (f"{field}s", field)
    remedy = f'give {argument}=[row["{key}"] for row in rows]'
    return unrecorded(f"a stream or a long list of {field}s", remedy)


def recorded_judge(judge: Judge | None) -> dict[str, Any]:
    if judge is None:
        return {}
    return judge.arguments or {"judge": unrecorded("a function as the judge", "give it again")}


def recorded_target(target: Any) -> Any:
    return None if target is None else _plain(target)


def file_digests(*sources: Any) -> dict[str, str]:
    """A hash of each of these arguments that is a file, by its name."""
    digests = {}
    for source in sources:
        if isinstance(source, str | PathLike) and Path(source).is_file() and not _is_stream(source):
            with Path(source).open("rb") as file:
                digests[fspath(source)] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return digests


def text_digests(texts_by_file: Mapping[str, list[str]]) -> dict[str, str]:
    """A hash of the texts that plugins have read from each file, pipe or data set."""
    return {
        f"the text of {name}": hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
        for name, texts in texts_by_file.items()
    }


def plugin_digests(plugins: Sequence[Plugin], registry: Registry) -> dict[str, str]:
    """A hash of the code of each plugin that is not built in, and of the models that they hold."""
    origins = {registry.origins.get(type(plugin)) for plugin in plugins}
    digests = file_digests(*(file for file in registry.files if file in origins))
    for plugin in plugins:
        if registry.origins.get(type(plugin), "guidekit") != "guidekit":
            digests[f"the plugin {plugin.name}, or a module that it imports,"] = code_digest(plugin)
        for value in vars(plugin).values():
            digests |= _held_digests(value)
    return digests


def _held_digests(value: object) -> dict[str, str]:
    """A function has no lasting digest, and is refused as unrecorded."""
    if isinstance(value, Judge) and value.arguments:
        name = f"the judge {value.name}"
    elif isinstance(value, Model):
        name = value.name
    else:
        return {}
    digests = {name: value.digest}
    if value.files_digest:
        digests[f"the config or the tokenizer of {value.name}"] = value.files_digest
    return digests


def revisions(plugins: Sequence[Plugin], others: Mapping[str, int]) -> dict[str, str]:
    """Digests for the code that no longer gives the texts that it first gave."""
    numbers = {f"the plugin {plugin.name}": plugin.revision for plugin in plugins} | dict(others)
    return {name: f"{_REVISION}{number}" for name, number in numbers.items() if number > 1}


def check_digests(recorded: Mapping[str, str], found: Mapping[str, str]) -> None:
    revised = [name for name, digest in found.items() if digest.startswith(_REVISION)]
    unless_recorded = dict.fromkeys(revised if recorded else (), f"{_REVISION}1")
    for name, digest in (unless_recorded | dict(recorded)).items():
        if found.get(name, digest) != digest:
            raise GuidekitError(
                f"{name} has changed since these texts were made; "
                "to sample with it as it is now, leave out the argument digests"
            )


def _is_stream(source: str | PathLike[str]) -> bool:
    path = Path(source)
    return (path.is_relative_to("/dev") and not path.is_relative_to("/dev/shm")) or path.is_fifo()


def _plain(item: Any) -> Any:
    """NumPy's numbers are no JSON values."""
    if not isinstance(item, Mapping):
        return item
    return {str(name): None if weight is None else float(weight) for name, weight in item.items()}
