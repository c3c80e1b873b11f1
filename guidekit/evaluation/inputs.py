"""The targets, the contexts and the real texts of a comparison."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from guidekit.data.options import Reading
from guidekit.data.reading import Rows
from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.evaluation.spec import Shared
from guidekit.models.model import Model
from guidekit.sampling.requests import (
    Target,
    checked_context,
    checked_count,
    context_rows,
    target_rows,
)
from guidekit.sampling.run import checked_unit
from guidekit.support.errors import GuidekitError


def comparison_contexts(shared: Shared, reading: Reading) -> list[str] | None:
    if shared.contexts is None:
        return None
    rows = _first_rows(
        context_rows(shared.contexts, reading), shared.contexts, shared.n, "contexts"
    )
    return [checked_context(text, where) for where, text in rows]


def comparison_targets(
    shared: Shared, model: Model, count: int | None, reading: Reading
) -> list[Target] | None:
    """Those of the file, or else targets like the labels of the model's training texts."""
    if shared.targets is not None:
        rows = _first_rows(target_rows(shared.targets, reading), shared.targets, count, "targets")
        for where, target in rows:
            model.parse_target(target, where)
        return [target for _, target in rows]
    unit = checked_unit(model, shared.unit)
    if unit is None:
        return None
    return _like_the_training_data(model, unit, count or shared.DEFAULT_TEXTS, shared.seed)


def _first_rows(
    rows: Iterator[tuple[str, Any]], source: str, count: int | None, what: str
) -> list[tuple[str, Any]]:
    first = list(islice(rows, count or MOST_ROWS + 1))
    checked_count(len(first), count, MOST_ROWS, source, what)
    return first


def _like_the_training_data(model: Model, unit: str, count: int, seed: int) -> list[Target]:
    """Draw a top label by its share of the texts, and then the labels of one such text."""
    statistics, rng = model.statistics[unit], np.random.default_rng(seed)
    labels = list(statistics.counts)
    counts = np.array(list(statistics.counts.values()))
    targets: list[Target] = []
    for _ in range(count):
        top_label = labels[rng.choice(len(labels), p=counts / counts.sum())]
        examples = statistics.targets[top_label]
        targets.append(examples[rng.integers(len(examples))])
    return targets


def real_texts(
    corpus: str, unit: str, count: int, seed: int, reading: Reading | None = None
) -> list[str]:
    """A uniform sample of the corpus's stories or sentences, kept as it streams by."""
    kept: list[str] = []
    rng, seen = np.random.default_rng(seed), 0
    for text in _texts_of_unit(Rows(corpus, reading, labelled=False), unit):
        seen += 1
        if seen <= count:
            kept.append(text)
        elif (place := rng.integers(seen)) < count:
            kept[place] = text
    if seen < count:
        raise GuidekitError(f"{corpus} has {seen} texts of the unit {unit}, and {count} are needed")
    return kept


def _texts_of_unit(rows: Rows, unit: str) -> Iterator[str]:
    last_story = None
    for row in rows:
        if row.unit == "story":
            last_story = row.story
            yield from [row.text] if unit == "story" else row.sentences
        elif unit == "sentence" and row.story != last_story:  # or its story has given it already
            yield from row.sentences
