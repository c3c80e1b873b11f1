"""How many texts the user wants, and for which targets, contexts and prompts."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from os import PathLike
from typing import Any, TypeVar

import numpy as np

from guidekit.data.inputs import (
    InputRow,
    OtherColumns,
    listed_prompt,
    read_contexts,
    read_prompts,
    read_targets,
)
from guidekit.data.options import ReadOptions
from guidekit.hooks.settings import MOST_TEXTS, Settings
from guidekit.models.judges.base import Judge
from guidekit.models.model import Model
from guidekit.sampling.targets import TargetLabels
from guidekit.support.errors import GuidekitError, brief

Target = str | Mapping[str, float]
Targets = str | PathLike[str] | Iterable[Target]
Contexts = str | PathLike[str] | Iterable[str]
Prompts = str | PathLike[str] | Iterable[str | Mapping[str, Any]]
T = TypeVar("T")
_TEXTS_PER_LABEL, _TEXTS_PER_TARGET = 3, 8
_MOST_CONTEXTS, _MOST_PROMPTS, _MOST_CHARACTERS = 1_000_000, 100_000, 100_000


class Requests:
    """All inputs are read and checked here, in one pass, since a file may be a pipe.

    An input is a row of each of the files. It gets `per_input` texts, one after the other.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        target: Target | None = None,
        targets: Targets | None = None,
        contexts: Contexts | None = None,
        prompts: Prompts | None = None,
        reading: ReadOptions | None = None,
        judge: Judge | None = None,
    ) -> None:
        if target is not None and targets is not None:
            raise GuidekitError("give one target or a list of targets, not both")
        if settings.context is not None and contexts is not None:
            raise GuidekitError("give one context or a list of contexts, not both")
        self._model, self._judge = model, judge
        n, reading = settings.n, reading or ReadOptions()
        self.labels = TargetLabels.for_no_target(model, judge)
        self.other_columns = OtherColumns()
        sizes: dict[str, int] = {}

        # Labels, or the one target, come round again for each input.
        self._bare_labels: dict[int, str] = {}
        if targets is not None:
            rows = self.other_columns.noting(targets, target_rows(targets, reading))
            self._vectors = self._parsed(islice(rows, n or MOST_TEXTS + 1))
            sizes["targets"] = checked_count(len(self._vectors), n, MOST_TEXTS, targets, "targets")
        elif target is not None:
            self._vectors = self._parsed([("the target", target)])
        else:
            self._vectors = self._vectorised(("the label", name) for name in self.labels.names)

        self.contexts: list[tuple[str, str]] = []
        if contexts is not None:
            rows = self.other_columns.noting(contexts, context_rows(contexts, reading))
            self.contexts = first_rows(rows, n, _MOST_CONTEXTS, contexts, "contexts")
            sizes["contexts"] = len(self.contexts)
        elif settings.context is not None:
            self.contexts = [("", checked_context(settings.context, "--context"))]

        self.prompts: list[tuple[str, dict[str, str]]] = []
        if prompts is not None:
            rows = self.other_columns.noting(prompts, prompt_rows(prompts, reading))
            self.prompts = first_rows(rows, n, _MOST_PROMPTS, prompts, "prompts")
            sizes["prompts"] = len(self.prompts)

        in_turn = len(self.labels.names) if target is None else 0
        usual = _TEXTS_PER_LABEL * in_turn if in_turn > 1 else _TEXTS_PER_TARGET
        self.inputs, self.per_input = paired_size(sizes) or n or usual, settings.per_input or 1
        self.count = self.inputs * self.per_input
        if self.count > MOST_TEXTS:
            raise GuidekitError(f"inputs times per_input is over the limit of {MOST_TEXTS:,}")

    def target(self, row: int) -> str | list[float]:
        """A bare label, or a vector."""
        if not len(self._vectors):
            return []
        row %= len(self._vectors)
        return self._bare_labels.get(row) or self._vectors[row].tolist()

    def named_labels(self) -> list[str]:
        """The labels that the targets give a weight, and do not leave free."""
        if not len(self._vectors):
            return []
        is_named = ~np.isnan(self._vectors).all(0)
        return [name for name, named in zip(self.labels.names, is_named, strict=True) if named]

    def context(self, row: int) -> tuple[str, str]:
        """The context's location for error messages, and its text."""
        where, text = self.contexts[row % len(self.contexts)] if self.contexts else ("", "")
        # A space at its end would become a token of its own, before the text's first word.
        return where, text if self._model.codec.keeps_context_as_typed else text.strip()

    def _parsed(self, rows: Iterable[tuple[str, Any]]) -> np.ndarray:
        """The first row settles whose labels the targets name."""
        rest = iter(rows)
        first = list(islice(rest, 1))
        if first:
            self.labels = TargetLabels.for_target(self._model, self._judge, *first[0])
        return self._vectorised(chain(first, rest))

    def _vectorised(self, rows: Iterable[tuple[str, Any]]) -> np.ndarray:
        """An array keeps a long list small. A bare label's row is zeros, with its name apart."""
        labels = len(self.labels.names)

        def vectors() -> Iterator[list[float]]:
            for row, (where, target) in enumerate(rows):
                parsed = self.labels.parse(target, where)
                if isinstance(parsed, str):
                    self._bare_labels[row] = parsed
                    parsed = [0.0] * labels
                yield parsed

        return np.fromiter(vectors(), (float, max(labels, 1)))


def target_rows(targets: Targets, reading: ReadOptions) -> Iterator[InputRow]:
    """Each target of a file or a list."""
    if isinstance(targets, str | PathLike):
        return read_targets(targets, reading)
    return (InputRow(f"target {number}", target) for number, target in enumerate(targets, 1))


def context_rows(contexts: Contexts, reading: ReadOptions) -> Iterator[InputRow]:
    if isinstance(contexts, str | PathLike):
        rows = read_contexts(contexts, reading)
    else:
        rows = (InputRow(f"context {number}", text) for number, text in enumerate(contexts, 1))
    return (row._replace(value=checked_context(row.value, row.where)) for row in rows)


def prompt_rows(prompts: Prompts, reading: ReadOptions) -> Iterator[InputRow]:
    if isinstance(prompts, str | PathLike):
        return read_prompts(prompts, reading)
    return (listed_prompt(item, f"prompt {number}") for number, item in enumerate(prompts, 1))


def first_rows(rows: Iterable[T], wanted: int | None, most: int, source: Any, what: str) -> list[T]:
    """As many as are wanted, or else all of them."""
    first = list(islice(rows, min(wanted or most + 1, most + 1)))
    checked_count(len(first), wanted, most, source, what)
    return first


def paired_size(sizes: Mapping[str, int]) -> int | None:
    """The number of rows of files that pair row by row, if there are any."""
    if len(set(sizes.values())) > 1:
        found = " and ".join(f"{size:,} {what}" for what, size in sizes.items())
        raise GuidekitError(f"there are {found}; give as many of each, or -n")
    return next(iter(sizes.values()), None)


def checked_count(found: int, wanted: int | None, most: int, source: Any, what: str) -> int:
    name = source if isinstance(source, str | PathLike) else "the list"
    if found > most:
        raise GuidekitError(f"{name} is over the limit of {most:,} {what}")
    if found < (wanted or 1):
        raise GuidekitError(f"{name} has {found} {what}" + (f", not {wanted}" if wanted else ""))
    return found


def checked_context(text: Any, where: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise GuidekitError(f"{where}: a context must have some text, not {brief(text)}")
    if len(text) > _MOST_CHARACTERS:
        raise GuidekitError(
            f"{where}: the context is too long; the limit is {_MOST_CHARACTERS:,} characters"
        )
    if re.search("[\ud800-\udfff]", text):
        raise GuidekitError(f"{where}: the context is not valid Unicode")
    return text
