"""What a comparison is to run, from arguments and from a TOML file."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guidekit.data.options import ReadOptions
from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.hooks.settings import Settings
from guidekit.models.judges.base import Judge
from guidekit.models.judges.loading import load_judge
from guidekit.plugin.options import Options, option
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.terminal import printable

MOST_CELLS = 100
MOST_SEEDS = 100
_LISTS = ("methods", "scales", "seeds", "metrics", "plugins")
_ONLY_FOR_METHODS = ("guidance", "scale", "schedule", "mask_last", "judge", "labels")
_ONLY_FOR_ALL = ("n", "unit", "seed", "batch_size", "compile", "cuda_graphs", "targets", "device")
_JUDGES = {"judge": "labels", "score_judge": "score_labels"}
_NOT_FOR_SAMPLE = ("corpus", "sources", *_JUDGES, *_JUDGES.values())
_PATHS = {"model", "targets", "contexts", "json_schema", "corpus", "sources", *_JUDGES}
_WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*')+|(["'])""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_PLUGIN_WITH_OPTIONS = re.compile(r"(--[\w-]+=)?[\w+-]+:\w+=")
_log = logging.getLogger(__name__)


class Shared(Settings):
    """What all methods have in common."""

    DEFAULT_TEXTS = 128

    n: int | None = option(None, "texts for each method and scale", low=1, high=MOST_ROWS)
    model: str = "builtin"
    family: str | None = None
    trust_remote_code: bool = False
    order: str | None = None
    targets: str | None = None
    contexts: str | None = None
    prompt: str | None = None
    template: str | None = None
    regex: str | None = None
    json_schema: str | None = None
    device: str = "auto"
    corpus: str | None = None
    judge: str = "builtin"
    labels: str | None = None
    score_judge: str | None = None
    score_labels: str | None = None
    sources: str | None = None
    strength: float | None = None
    candidates: int | None = None

    def sample_arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in self.values().items() if value is not None}
        return {name: value for name, value in given.items() if name not in _NOT_FOR_SAMPLE}


class _Entry(Options):
    method: str
    name: str | None = None
    scales: tuple[float, ...] = ()


class _Seeds(Options):
    seeds: tuple[int, ...] = option((), "", low=0, high=2**63 - 1)


@dataclass(frozen=True)
class Method:
    """`arguments` are for `sample`. With no `scales`, the method runs at its own."""

    name: str
    arguments: dict[str, Any]
    scales: tuple[float, ...] = ()
    typed: str = ""


@dataclass(frozen=True)
class Spec:
    """`shared.seed` is the first of the `seeds`. It also draws the targets and the real texts.

    `judges` has those that were given as Python objects, by their option's name.
    """

    shared: Shared
    methods: list[Method]
    seeds: list[int]
    metrics: list[Any]
    plugins: list[str]
    reading: ReadOptions
    judges: dict[str, Any]

    def load_judge(self, key: str) -> Judge:
        """The one that `judge` or `score_judge` gives."""
        source = self.judges.get(key) or getattr(self.shared, key)
        labels = getattr(self.shared, _JUDGES[key])
        return load_judge(source, labels=labels, device=self.shared.device)


def read_spec(path: files.PathLike | None, given: Mapping[str, Any]) -> Spec:
    """The arguments that are given win over the file's."""
    values, where = {} if path is None else _from_file(Path(path)), str(path or "compare")
    if given.keys() & {"seed", "seeds"}:  # either one replaces both of the file's
        values = {key: value for key, value in values.items() if key not in ("seed", "seeds")}
    values |= given
    reading = ReadOptions.take(values, where)
    judges = _take_judges(values)
    if isinstance(values.get("json_schema"), Mapping):
        values["json_schema"] = json.dumps(dict(values["json_schema"]), default=str)
    lists = {key: files.as_list(values.pop(key, ())) for key in _LISTS}
    if unknown := sorted(values.keys() - Shared.describe().keys()):
        valid = listing([*_LISTS, *Shared.describe(), *ReadOptions.describe()])
        raise GuidekitError(f"{where}: no option {brief(unknown[0])}; options: {valid}")
    if not lists["methods"]:
        raise GuidekitError(f'{where}: no method is given; add one, as in --method "cfg"')
    methods = [read_method(entry, _numbers(lists["scales"]), where) for entry in lists["methods"]]
    if sum(len(method.scales) or 1 for method in methods) > MOST_CELLS:
        raise GuidekitError(f"{where}: methods times scales is over the limit of {MOST_CELLS}")

    if seeds := _seeds(lists["seeds"], where):
        if "seed" in values:
            raise GuidekitError(f"{where}: give seed or seeds, not both")
        values["seed"] = seeds[0]
    shared = Shared.create(values, where)
    plugins = [str(file) for file in lists["plugins"]]
    return Spec(shared, methods, seeds or [shared.seed], lists["metrics"], plugins, reading, judges)


def _take_judges(values: dict[str, Any]) -> dict[str, Any]:
    """Leave only text in `values`, and return the judges that are Python objects."""
    objects = {}
    for key, labels in _JUDGES.items():
        if isinstance(values.get(labels), list | tuple):
            values[labels] = ",".join(map(str, values[labels]))
        if isinstance(judge := values.get(key), Judge) or callable(judge):
            objects[key] = judge
            name = getattr(judge, "name", None) or getattr(judge, "__name__", "function")
            values[key] = f"<{name}, from Python>"
    if values.get("score_labels") and not values.get("score_judge"):
        raise GuidekitError("--score-labels needs --score-judge")
    return objects


def _numbers(given: list[Any]) -> list[Any]:
    """A flag gives its list as one text, `1,2,3`."""
    return given[0].split(",") if len(given) == 1 and isinstance(given[0], str) else given


def _seeds(given: list[Any], where: str) -> list[int]:
    seeds = list(dict.fromkeys(_Seeds.create({"seeds": _numbers(given)}, where).seeds))
    if len(seeds) > MOST_SEEDS:
        raise GuidekitError(f"{where}: seeds is over the limit of {MOST_SEEDS}")
    if len(seeds) == 1 and seeds[0] > 1:
        _log.warning("seeds names only the seed %d; for several, list them, as in 0,1,2", *seeds)
    return seeds


def _from_file(path: Path) -> dict[str, Any]:
    """A path in the file is taken from the file's own folder, if it is there."""

    def located(value: Any) -> Any:
        beside = isinstance(value, str) and (path.parent / value).exists()
        return str(path.parent / value) if beside else value

    values = files.read_toml(path)
    for key in values.keys() & _PATHS:
        values[key] = located(values[key])
    return values | {
        "plugins": [located(file) for file in files.as_list(values.get("plugins", ()))]
    }


def read_method(given: Any, scales: list[Any], where: str) -> Method:
    table = given if isinstance(given, Mapping) else {"method": given}
    entry = _Entry.create({"scales": scales, **table}, where)
    where = f"the method {brief(entry.method)}"
    words = _words(entry.method, where)
    if not (words and words[0].startswith("-")):
        words.insert(0, "--guidance")
    name = printable(entry.name or entry.method)
    return Method(name, _arguments(words, where), tuple(dict.fromkeys(entry.scales)), entry.method)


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
    shared = [name for name in Shared.describe() if name not in _ONLY_FOR_ALL + _NOT_FOR_SAMPLE]
    names = {"--" + name.replace("_", "-"): name for name in [*_ONLY_FOR_METHODS, *shared]}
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
