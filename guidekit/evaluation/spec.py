"""What a comparison is to run, from arguments and from a TOML file."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.plugin.options import Options, option
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief, listing

MOST_CELLS = 100
_FLAGS = (
    "guidance",
    "scale",
    "schedule",
    "mask-last",
    "prompt",
    "template",
    "steps",
    "eta",
    "temperature",
    "model",
)
_LISTS = ("methods", "scales", "metrics", "plugins")


class Shared(Options):
    """What all methods have in common."""

    n: int | None = option(None, "texts for each method and scale", low=1, high=MOST_ROWS)
    model: str = "builtin"
    targets: str | None = None
    corpus: str | None = None
    unit: str | None = None
    steps: int | None = None
    eta: float | None = None
    temperature: float | None = None
    seed: int = option(0, "of targets and noise", low=0, high=2**63 - 1)
    judge: str = "builtin"
    batch_size: int | None = None
    device: str = "auto"


class _Entry(Options):
    method: str
    name: str | None = None
    scales: tuple[float, ...] = ()


@dataclass(frozen=True)
class Method:
    """`arguments` are for `sample`. With no `scales`, the method runs at its own."""

    name: str
    arguments: dict[str, Any]
    scales: tuple[float, ...] = ()


@dataclass(frozen=True)
class Spec:
    shared: Shared
    methods: list[Method]
    metrics: list[Any]
    plugins: list[str]


def read_spec(path: files.PathLike | None, given: Mapping[str, Any]) -> Spec:
    """The arguments that are given win over the file's."""
    values, where = {} if path is None else _from_file(Path(path)), str(path or "compare")
    values |= given
    methods, scales, metrics, plugins = (files.as_list(values.pop(key, ())) for key in _LISTS)
    if len(scales) == 1 and isinstance(scales[0], str):
        scales = scales[0].split(",")
    if unknown := sorted(values.keys() - Shared.describe().keys()):
        valid = listing([*_LISTS, *Shared.describe()])
        raise GuidekitError(f"{where}: no option {brief(unknown[0])}; options: {valid}")
    if not methods:
        raise GuidekitError(f'{where}: no method is given; add one, as in --method "cfg"')
    parsed = [_method(entry, scales, where) for entry in methods]
    if sum(len(method.scales) or 1 for method in parsed) > MOST_CELLS:
        raise GuidekitError(f"{where}: methods times scales is over the limit of {MOST_CELLS}")
    return Spec(Shared.create(values, where), parsed, metrics, [str(file) for file in plugins])


def _from_file(path: Path) -> dict[str, Any]:
    """A path in the file is taken from the file's own folder, if it is there."""

    def located(value: Any) -> Any:
        beside = isinstance(value, str) and (path.parent / value).exists()
        return str(path.parent / value) if beside else value

    values = files.read_toml(path)
    for key in values.keys() & {"model", "targets", "corpus", "judge"}:
        values[key] = located(values[key])
    return values | {
        "plugins": [located(file) for file in files.as_list(values.get("plugins", ()))]
    }


def _method(given: Any, scales: list[Any], where: str) -> Method:
    table = given if isinstance(given, Mapping) else {"method": given}
    entry = _Entry.create({"scales": scales, **table}, where)
    where = f"the method {brief(entry.method)}"
    try:
        words = shlex.split(entry.method)
    except ValueError as error:
        raise GuidekitError(f"{where}: {error}") from None
    remaining = iter(words if words and words[0].startswith("-") else ["--guidance", *words])
    arguments: dict[str, Any] = {}
    for word in remaining:
        flag, equals, attached = word.partition("=")
        if flag not in (valid := [f"--{name}" for name in _FLAGS]):
            raise GuidekitError(
                f"{where}: expected a flag, not {brief(word)}; flags: {listing(valid)}"
            )
        if (value := attached if equals else next(remaining, None)) is None:
            raise GuidekitError(f"{where}: {flag} needs a value")
        key = flag[2:].replace("-", "_")
        arguments[key] = [*arguments.get(key, []), value] if key == "guidance" else value
    return Method(entry.name or entry.method, arguments, tuple(dict.fromkeys(entry.scales)))
