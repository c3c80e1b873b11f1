"""One cell of a comparison: a method at a scale."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from guidekit.evaluation.measure import Judged, Measure, pooled

UNCONDITIONAL = "unconditional"
PLAIN = "plain conditioning"
REAL = "real texts"
SAMPLES, CACHE, INPUTS = "samples", "cache", "inputs"


@dataclass
class Cell:
    """`file` holds the samples. Real texts have none, and no cost. Masked models have no drift.

    A row of the comparison joins the cells in `by_seed`. `sources` are the texts that were
    rewritten, if any were. `environment` is that which made the samples, if it was recorded.
    """

    method: str
    scale: float | None
    judged: Judged
    measures: dict[str, Measure]
    file: str | None = None
    cost: dict[str, float] = field(default_factory=dict)
    drift: dict[str, list[float]] = field(default_factory=dict)
    contexts: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    environment: dict[str, str] | None = None
    by_seed: dict[int, "Cell"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.method if self.scale is None else f"{self.method} @ {self.scale:g}"


def joined(by_seed: dict[int, Cell]) -> Cell:
    """The texts of all seeds, one seed after another, with their measures pooled by target."""
    cells = list(by_seed.values())
    first = cells[0]
    texts = [text for cell in cells for text in cell.judged.texts]
    scores = np.concatenate([cell.judged.scores for cell in cells])
    targets = None
    if first.judged.has_targets:
        targets = np.concatenate([cell.judged.targets for cell in cells])
    return Cell(
        first.method,
        first.scale,
        Judged(texts, targets, scores, first.judged.labels, kind=first.judged.kind),
        {name: pooled([cell.measures[name] for cell in cells]) for name in first.measures},
        first.file,
        cost=means([cell.cost for cell in cells]),
        drift=means([cell.drift for cell in cells]),
        contexts=[context for cell in cells for context in cell.contexts],
        sources=[source for cell in cells for source in cell.sources],
        by_seed=by_seed,
    )


def means(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Each key's mean over the records. Where a record lacks it, it counts as 0."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: np.mean([own.get(key, 0) for own in records], axis=0).tolist() for key in keys}
