"""What is drawn for a text before it is denoised: its target, its length and any given tokens."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice, repeat
from os import PathLike
from typing import Any

import numpy as np

from guidekit.sampling.noise import key
from guidekit.sampling.run import Run
from guidekit.sampling.settings import MOST_TEXTS
from guidekit.support.errors import GuidekitError
from guidekit.support.files import read_json_lines
from guidekit.support.labels import parse_target

Target = str | Mapping[str, float]
Targets = str | PathLike[str] | Iterable[Target]
_TEXTS_PER_LABEL, _TEXTS_PER_TARGET = 3, 8


@dataclass(frozen=True)
class Plan:
    index: int
    target: list[float]
    tokens: list[int]


def plans(run: Run, target: Target | None, targets: Targets | None) -> tuple[int, Iterator[Plan]]:
    """The number of texts, and their plans. The targets are all checked before this returns."""
    count, wanted = _wanted(run, target, targets)
    clear_targets = cache(lambda label: run.model.clear_targets(label, run.unit))

    def plan(index: int, asked: str | list[float]) -> Plan:
        for_target, for_tokens = (
            np.random.default_rng(key(run.settings.seed, index, use) % 2**64)
            for use in ("target", "tokens")
        )
        if isinstance(asked, str):
            choices = clear_targets(asked)
            asked = choices[for_target.integers(len(choices))]
        tokens = run.layout(for_tokens) if run.layout else [-1] * run.draw_length(for_tokens)
        return Plan(index, list(asked), tokens)

    return count, (plan(index, asked) for index, asked in enumerate(islice(wanted, count)))


def _wanted(
    run: Run, target: Target | None, targets: Targets | None
) -> tuple[int, Iterator[str | list[float]]]:
    labels, n = run.model.labels, run.settings.n
    if target is not None and targets is not None:
        raise GuidekitError("give one target or a list of targets, not both")
    if target is not None:
        return n or _TEXTS_PER_TARGET, repeat(parse_target(target, labels, "the target"))
    if targets is None:
        count = n or _TEXTS_PER_LABEL * len(labels)
        return count, (labels[index % len(labels)] for index in range(count))
    # One pass only, since the file may be a pipe. An array keeps a long list small.
    names: dict[int, str] = {}

    def parse(index: int, where: str, given: Any) -> list[float]:
        parsed = parse_target(given, labels, where)
        if isinstance(parsed, str):
            names[index] = parsed
            return [0.0] * len(labels)
        return parsed

    rows = enumerate(islice(read_targets(targets), n or MOST_TEXTS + 1))
    vectors = np.fromiter((parse(i, *row) for i, row in rows), (float, len(labels)))
    source = targets if isinstance(targets, str | PathLike) else "the list"
    if len(vectors) > MOST_TEXTS:
        raise GuidekitError(f"{source} is over the limit of {MOST_TEXTS:,} targets")
    if len(vectors) < (n or 1):
        raise GuidekitError(f"{source} has {len(vectors)} targets" + (f", not {n}" if n else ""))
    return len(vectors), (names.get(i) or vector.tolist() for i, vector in enumerate(vectors))


def read_targets(targets: Targets) -> Iterator[tuple[str, Any]]:
    """Each target of a file or a list, with its location for error messages."""
    if not isinstance(targets, str | PathLike):
        yield from ((f"target {number}", target) for number, target in enumerate(targets, 1))
        return
    for where, record in read_json_lines(targets):
        if "target" not in record:
            raise GuidekitError(f'{where}: the field "target" is missing')
        yield where, record["target"]
