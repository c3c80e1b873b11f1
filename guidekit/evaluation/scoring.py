"""A judge and metrics, loaded once, that score any number of sets of texts."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from guidekit.evaluation.measure import Judged, Measure, NoTargetsError
from guidekit.models.judges.base import Judge
from guidekit.plugin.about import About
from guidekit.plugin.base import Metric
from guidekit.plugin.registry import Registry, Spec
from guidekit.support.errors import GuidekitError, NonFiniteError, listing, plugin_errors
from guidekit.support.files import as_list

MOST_ROWS = 100_000
_NEEDS = {"sources": "rewritten texts, each with its source", "real": "real texts; give --corpus"}


class Scorer:
    """With no `metrics`, it uses every metric that is registered and has what it needs.

    Metrics with `needs` join in `supply`, so the others can be loaded before any text is made.
    """

    def __init__(
        self, judge: Judge, metrics: Spec | Iterable[Spec], registry: Registry, device: str
    ) -> None:
        named = as_list(metrics)
        self._were_named = bool(named)
        self._wanted = [registry.create(spec, Metric) for spec in named or registry.of_kind(Metric)]
        chosen = {metric.name for metric in self._wanted}
        companions = dict.fromkeys(name for metric in self._wanted for name in metric.beside)
        self._wanted += [registry.create(name, Metric) for name in companions if name not in chosen]
        self.metrics = [metric for metric in self._wanted if not metric.needs]
        self.judge, self.device = judge, device
        self.real: Sequence[str] = ()
        self._loaded: list[Metric] = []

    @property
    def was_asked_for_sources(self) -> bool:
        return self._were_named and any("sources" in metric.needs for metric in self._wanted)

    def supply(self, real: Sequence[str], has_sources: bool) -> None:
        """Give the real texts to measure against, and say whether the texts are rewrites."""
        at_hand = {"real": bool(real), "sources": has_sources}
        self.real, self.metrics = real, []
        for metric in self._wanted:
            missing = [need for need in metric.needs if not at_hand.get(need)]
            if not missing:
                self.metrics.append(metric)
            elif self._were_named:
                raise GuidekitError(f"{metric.name} needs {_NEEDS.get(missing[0], missing[0])}")

    def load_metrics(self) -> None:
        """Load those that are not loaded yet."""
        for metric in self.metrics:
            if metric not in self._loaded:
                with plugin_errors(metric.name):
                    metric.load(self.device)
                self._loaded.append(metric)

    def judged(
        self,
        texts: Sequence[str],
        targets: Sequence[Sequence[float]] | None,
        sources: Sequence[str] = (),
    ) -> Judged:
        """`targets` are in the order of the judge's labels."""
        scores = self.judge.score(texts).double().numpy()
        vectors = None if targets is None else np.array(targets, float)
        return Judged(list(texts), vectors, scores, self.judge.labels, sources, self.real)

    def measures(self, judged: Judged) -> dict[str, Measure]:
        """A metric that reads the targets is left out where there are none."""
        measures: dict[str, Measure] = {}
        for metric in self.metrics:
            if "sources" in metric.needs and not judged.sources:  # as real texts have none
                continue
            try:
                measures |= measured(metric, judged)
            except NoTargetsError:
                continue
        return measures

    def nothing_to_measure(self) -> GuidekitError:
        names = listing(metric.name for metric in self.metrics)
        return GuidekitError(f"the texts have no targets, and every metric needs them: {names}")

    def about(self, names: Iterable[str], **others: About) -> dict[str, dict[str, Any]]:
        """How each of these measures is shown, as JSON values."""
        known = {k: about for metric in self.metrics for k, about in metric.about.items()} | others
        return {name: asdict(known.get(name) or About(name)) for name in names}


def measured(metric: Metric, judged: Judged) -> dict[str, Measure]:
    with plugin_errors(metric.name, passing=(NoTargetsError,)):
        measures: object = metric.measure(judged)
    shape = (len(judged.texts),)
    if not isinstance(measures, dict) or not all(isinstance(m, Measure) for m in measures.values()):
        raise GuidekitError(f"{metric.name}: measure must give a dict of names and Measure objects")
    for name, measure in measures.items():
        if not measure.totals.shape == measure.counts.shape == shape:
            raise GuidekitError(f"{metric.name}: {name} must have one number for each text")
        if not np.isfinite(measure.totals + measure.counts).all():
            raise NonFiniteError(f"{metric.name}: {name} holds NaN or infinity")
    return measures
