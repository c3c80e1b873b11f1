"""The targets and the real texts of a comparison."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from guidekit.data.columns import read_targets
from guidekit.data.options import Reading
from guidekit.data.reading import Rows
from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.evaluation.spec import Shared
from guidekit.models.model import Model
from guidekit.sampling.plan import Target
from guidekit.support.errors import GuidekitError
from guidekit.support.labels import parse_target

_DEFAULT_TEXTS = 128


def comparison_targets(
    shared: Shared, model: Model, unit: str, reading: Reading | None = None
) -> list[Target]:
    """Those of the file, or else targets like the labels of the model's training texts."""
    if shared.targets is None:
        return _like_the_training_data(model, unit, shared.n or _DEFAULT_TEXTS, shared.seed)
    targets = read_targets(shared.targets, reading or Reading())
    rows = list(islice(targets, shared.n or MOST_ROWS + 1))
    if len(rows) > MOST_ROWS:
        raise GuidekitError(f"{shared.targets} is over the limit of {MOST_ROWS:,} targets")
    if len(rows) < (shared.n or 1):
        raise GuidekitError(f"{shared.targets} has {len(rows)} targets, which is too few")
    for where, target in rows:
        parse_target(target, model.labels, where)
    return [target for _, target in rows]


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
