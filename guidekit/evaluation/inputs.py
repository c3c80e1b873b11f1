"""The targets and the real texts of a comparison."""

from itertools import islice

import numpy as np

from guidekit.data.reading import open_rows
from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.evaluation.spec import Shared
from guidekit.models.model import Model
from guidekit.sampling.plan import Target, read_targets
from guidekit.support.errors import GuidekitError
from guidekit.support.labels import parse_target

_DEFAULT_TEXTS = 128


def comparison_targets(shared: Shared, model: Model, unit: str) -> list[Target]:
    """Those of the file, or else targets like the labels of the model's training texts."""
    if shared.targets is None:
        about, rng = model.statistics[unit], np.random.default_rng(shared.seed)
        labels, counts = list(about.counts), np.array(list(about.counts.values()))
        tops = (
            about.targets[labels[rng.choice(len(labels), p=counts / counts.sum())]]
            for _ in range(shared.n or _DEFAULT_TEXTS)
        )
        return [alike[rng.integers(len(alike))] for alike in tops]
    rows = list(islice(read_targets(shared.targets), shared.n or MOST_ROWS + 1))
    if len(rows) > MOST_ROWS:
        raise GuidekitError(f"{shared.targets} is over the limit of {MOST_ROWS:,} targets")
    if len(rows) < (shared.n or 1):
        raise GuidekitError(f"{shared.targets} has {len(rows)} targets, which is too few")
    for where, target in rows:
        parse_target(target, model.labels, where)
    return [target for _, target in rows]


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
