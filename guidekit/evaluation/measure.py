"""What a metric is given and what it returns, with bootstrap intervals."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from guidekit.evaluation.words import spans_among_words, split_words
from guidekit.models.judges.base import Kind
from guidekit.models.scorers.language import Span
from guidekit.support.errors import GuidekitError

RESAMPLES = 1000
_DRAWS_AT_ONCE = 2**20


class NoTargetsError(GuidekitError):
    """A metric read the targets of texts that have none."""


class Judged:
    """Texts, with (texts, labels) arrays of their targets and of the judge's scores.

    A target has NaN for a free label. `kind` is the judge's. `sources` has what each text is a
    rewrite of, and `real` has real texts. Either may be empty. `contexts` has what stood before
    each text, and `given` the spans of its characters that a prompt or a template gave.
    """

    def __init__(
        self,
        texts: list[str],
        targets: np.ndarray | None,
        scores: np.ndarray,
        labels: list[str],
        sources: Sequence[str] = (),
        real: Sequence[str] = (),
        *,
        kind: Kind = "single-label",
        contexts: Sequence[str] = (),
        given: Sequence[Sequence[Span]] = (),
    ) -> None:
        self.sources, self.real = list(sources), list(real)
        self.texts, self.scores, self.labels, self.kind = texts, scores, labels, kind
        self.contexts = list(contexts) or [""] * len(texts)
        self.given = list(given) or [()] * len(texts)
        self.has_targets = targets is not None
        self._targets = targets

    @property
    def targets(self) -> np.ndarray:
        """A metric that reads them is left out for texts that have none."""
        if self._targets is None:
            raise NoTargetsError("the texts have no targets")
        return self._targets

    @cached_property
    def words(self) -> list[list[str]]:
        """Each text's words, without punctuation, and without the UNK of word-level models."""
        return [split_words(text) for text in self.texts]

    def without_punctuation(self) -> "Judged":
        """The same with only the words of each text and context, a space apart."""
        bare = copy(self)
        bare.texts = [" ".join(words) for words in self.words]
        bare.contexts = [" ".join(split_words(context)) for context in self.contexts]
        bare.given = list(map(spans_among_words, self.texts, self.given))
        return bare


class Measure:
    """sum(totals) / sum(counts) over the texts, or the exponential of that.

    With no `counts` it is the mean of `totals`. Kept by text, any measure can be resampled.
    """

    def __init__(
        self, totals: ArrayLike, counts: ArrayLike | None = None, exponential: bool = False
    ) -> None:
        self.totals, self.exponential = np.asarray(totals, float), exponential
        self.counts = np.ones_like(self.totals) if counts is None else np.asarray(counts, float)

    @property
    def value(self) -> float:
        """NaN where there is nothing to count, such as the pairs of one-word texts."""
        return float(self._over(slice(None)))

    @cached_property
    def replicates(self) -> np.ndarray:
        """The value on resampled texts. Measures of equally many texts share the draws."""
        rng, n = np.random.default_rng(0), len(self.totals)
        block = max(1, _DRAWS_AT_ONCE // n)
        sizes = (min(block, RESAMPLES - done) for done in range(0, RESAMPLES, block))
        return np.concatenate([self._over(rng.integers(n, size=(size, n))) for size in sizes])

    def _over(self, rows: slice | np.ndarray) -> np.ndarray:
        count = self.counts[rows].sum(-1)
        mean = self.totals[rows].sum(-1) / np.where(count, count, np.nan)
        return np.exp(mean) if self.exponential else mean


def pooled(by_seed: Sequence[Measure]) -> Measure:
    """One measure of the same targets under several seeds.

    A target's texts are not independent, so they are summed, and a resample takes all or none.
    """
    totals = np.sum([measure.totals for measure in by_seed], axis=0)
    counts = np.sum([measure.counts for measure in by_seed], axis=0)
    return Measure(totals, counts, by_seed[0].exponential)


def estimate(measure: Measure, minus: Measure | None = None) -> dict[str, Any]:
    """A value, or a paired difference, with its 95% interval, as JSON values."""
    value, replicates = measure.value, measure.replicates
    if minus is not None:
        value, replicates = value - minus.value, replicates - minus.replicates
    if not np.isfinite(value):
        return {"value": None, "low": None, "high": None}
    low, high = np.nanquantile(replicates, [0.025, 0.975]).tolist()
    return {"value": value, "low": low, "high": high}
