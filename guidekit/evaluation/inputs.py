"""The targets, the contexts and the real texts of a comparison."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from guidekit.data.reading import open_rows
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


def comparison_contexts(shared: Shared) -> list[str] | None:
    if shared.contexts is None:
        return None
    rows = _first_rows(context_rows(shared.contexts), shared.contexts, shared.n, "contexts")
    return [checked_context(text, where) for where, text in rows]


def comparison_targets(shared: Shared, model: Model, count: int | None) -> list[Target] | None:
    """Those of the file, or else targets like the labels of the model's training texts."""
    if shared.targets is not None:
        rows = _first_rows(target_rows(shared.targets), shared.targets, count, "targets")
        for where, target in rows:
            model.parse_target(target, where)
        return [target for _, target in rows]
    unit = checked_unit(model, shared.unit)
    if unit is None:
        return None
    about, rng = model.statistics[unit], np.random.default_rng(shared.seed)
    labels, counts = list(about.counts), np.array(list(about.counts.values()))
    targets: list[Target] = []
    for _ in range(count or shared.DEFAULT_TEXTS):
        alike = about.targets[labels[rng.choice(len(labels), p=counts / counts.sum())]]
        targets.append(alike[rng.integers(len(alike))])
    return targets


def _first_rows(
    rows: Iterator[tuple[str, Any]], source: str, count: int | None, what: str
) -> list[tuple[str, Any]]:
    first = list(islice(rows, count or MOST_ROWS + 1))
    checked_count(len(first), count, MOST_ROWS, source, what)
    return first


def real_texts(corpus: str, unit: str, count: int, seed: int) -> list[str]:
    """A uniform sample of the corpus's stories or sentences, kept as it streams by."""
    kept: list[str] = []
    rng, seen, story = np.random.default_rng(seed), 0, None
    with open_rows(corpus, labelled=False) as rows:
        for row in rows:
            if unit == "story":
                texts = [row.text] if row.unit == "story" else []
            else:  # a story's own sentences may follow it as rows
                texts = [] if row.unit == "sentence" and row.story == story else row.sentences
            story = row.story if row.unit == "story" else story
            for text in texts:
                seen += 1
                if seen <= count:
                    kept.append(text)
                elif (place := rng.integers(seen)) < count:
                    kept[place] = text
    if seen < count:
        raise GuidekitError(f"{corpus} has {seen} texts of the unit {unit}, and {count} are needed")
    return kept
