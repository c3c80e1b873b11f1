"""How many texts the user wants, and for which targets and contexts."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from os import PathLike
from typing import Any

import numpy as np

from guidekit.data.columns import read_contexts, read_targets
from guidekit.data.options import ReadOptions
from guidekit.hooks.settings import MOST_TEXTS, Settings
from guidekit.models.judges.base import Judge
from guidekit.models.model import Model
from guidekit.sampling.targets import TargetLabels
from guidekit.support.errors import GuidekitError, brief

Target = str | Mapping[str, float]
Targets = str | PathLike[str] | Iterable[Target]
Contexts = str | PathLike[str] | Iterable[str]
_TEXTS_PER_LABEL, _TEXTS_PER_TARGET = 3, 8
_MOST_CONTEXTS, _MOST_CHARACTERS = 1_000_000, 100_000


class Requests:
    """All rows are read and checked here, in one pass, since a file may be a pipe."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        target: Target | None = None,
        targets: Targets | None = None,
        contexts: Contexts | None = None,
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

        # Both kinds of row come round again if there are more texts than rows.
        self._bare_labels: dict[int, str] = {}
        if targets is not None:
            self._vectors = self._parsed(islice(target_rows(targets, reading), n or MOST_TEXTS + 1))
            n = checked_count(len(self._vectors), n, MOST_TEXTS, targets, "targets")
        elif target is not None:
            self._vectors = self._parsed([("the target", target)])
        else:
            self._vectors = self._vectorised(("the label", name) for name in self.labels.names)

        self.contexts: list[tuple[str, str]] = []
        if contexts is not None:
            rows = islice(context_rows(contexts, reading), settings.n or _MOST_CONTEXTS + 1)
            self.contexts = [(where, checked_context(text, where)) for where, text in rows]
            found = checked_count(
                len(self.contexts), settings.n, _MOST_CONTEXTS, contexts, "contexts"
            )
            if n not in (None, found):
                raise GuidekitError(
                    f"there are {n:,} targets and {found:,} contexts; give as many of each, or -n"
                )
            n = found
        elif settings.context is not None:
            self.contexts = [("", checked_context(settings.context, "--context"))]

        in_turn = len(self.labels.names) if target is None else 0
        self.count = n or (_TEXTS_PER_LABEL * in_turn if in_turn > 1 else _TEXTS_PER_TARGET)

    def target(self, index: int) -> str | list[float]:
        """A bare label, or a vector."""
        if not len(self._vectors):
            return []
        row = index % len(self._vectors)
        return self._bare_labels.get(row) or self._vectors[row].tolist()

    def context(self, index: int) -> tuple[str, str]:
        """The context's location for error messages, and its text."""
        where, text = self.contexts[index % len(self.contexts)] if self.contexts else ("", "")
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


def target_rows(targets: Targets, reading: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each target of a file or a list, with its location for error messages."""
    if isinstance(targets, str | PathLike):
        return read_targets(targets, reading)
    return ((f"target {number}", target) for number, target in enumerate(targets, 1))


def context_rows(contexts: Contexts, reading: ReadOptions) -> Iterator[tuple[str, Any]]:
    if isinstance(contexts, str | PathLike):
        return read_contexts(contexts, reading)
    return ((f"context {number}", context) for number, context in enumerate(contexts, 1))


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
