"""The targets, the contexts, the sources and the real texts of a comparison."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from guidekit.data.options import ReadOptions
from guidekit.data.reading import Rows
from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.evaluation.spec import Shared
from guidekit.models.judges.base import Judge
from guidekit.models.model import Model
from guidekit.rewriting.rewrite import read_sources
from guidekit.sampling.requests import (
    Target,
    checked_context,
    checked_count,
    context_rows,
    target_rows,
)
from guidekit.sampling.sampler import checked_unit
from guidekit.sampling.targets import TargetLabels
from guidekit.support import files
from guidekit.support.errors import GuidekitError

_REFERENCE_TEXTS = 1000


def comparison_contexts(shared: Shared, reading: ReadOptions) -> list[str] | None:
    if shared.contexts is None:
        return None
    rows = _first_rows(
        context_rows(shared.contexts, reading), shared.contexts, shared.n, "contexts"
    )
    return [checked_context(text, where) for where, text in rows]


def comparison_sources(shared: Shared, reading: ReadOptions) -> list[str] | None:
    if shared.sources is None:
        return None
    return [text for _, text in read_sources(None, shared.sources, shared.n, reading)]


def targets_from_file(
    shared: Shared, model: Model, judge: Judge, count: int | None, reading: ReadOptions
) -> tuple[TargetLabels, list[Target]]:
    assert shared.targets is not None
    rows = _first_rows(target_rows(shared.targets, reading), shared.targets, count, "targets")
    labels = TargetLabels.for_target(model, judge, *rows[0])
    for where, target in rows:
        labels.parse(target, where)
    return labels, [target for _, target in rows]


def drawn_targets(shared: Shared, labels: TargetLabels, count: int) -> list[Target] | None:
    """A judge's labels in turn, or targets like the labels of the model's training texts."""
    if labels.judge:
        return list(islice(cycle(labels.names), count))
    unit = checked_unit(labels.model, shared.unit)
    if unit is None:
        return None
    return _like_the_training_data(labels.model, unit, count, shared.seed)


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


def corpus_reading(corpus: str, reading: ReadOptions) -> ReadOptions:
    """`--encoding` may be meant for another file, so a corpus in UTF-8 does without it."""
    path = Path(corpus).expanduser()
    if reading.encoding is None or not path.is_file():
        return reading
    try:
        with files.reading(path), files.open_text(path) as lines:
            is_utf8 = not any("\0" in line for line in lines)  # UTF-16 may decode, with NULs
    except (UnicodeError, GuidekitError):
        is_utf8 = False
    return replace(reading, encoding=None) if is_utf8 else reading


def real_texts(
    corpus: str, unit: str, count: int, seed: int, reading: ReadOptions | None = None
) -> list[str]:
    """A uniform sample of the corpus's stories or sentences."""
    kept = _reservoir(_texts_of_unit(Rows(corpus, reading, labelled=False), unit), count, seed)
    if len(kept) < count:
        raise GuidekitError(
            f"{corpus} has {len(kept)} texts of the unit {unit}, and {count} are needed"
        )
    return kept


def reference_texts(
    corpus: str, unit: str, seed: int, reading: ReadOptions | None, besides: Iterable[str] = ()
) -> list[str]:
    """Real texts for metrics to measure against. None is among those that are measured."""
    left_out = set(besides)
    texts = _texts_of_unit(Rows(corpus, reading, labelled=False), unit)
    return _reservoir((text for text in texts if text not in left_out), _REFERENCE_TEXTS, seed)


def _reservoir(texts: Iterable[str], count: int, seed: int) -> list[str]:
    """A uniform sample of up to `count`, kept as the texts stream by."""
    kept: list[str] = []
    rng = np.random.default_rng(seed)
    for seen, text in enumerate(texts, 1):
        if seen <= count:
            kept.append(text)
        elif (place := rng.integers(seen)) < count:
            kept[place] = text
    return kept


def _texts_of_unit(rows: Rows, unit: str) -> Iterator[str]:
    last_story = None
    for row in rows:
        if row.unit == "story":
            last_story = row.story
            yield from [row.text] if unit == "story" else row.sentences
        elif unit == "sentence" and row.story != last_story:  # or its story has given it already
            yield from row.sentences
