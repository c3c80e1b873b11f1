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
from guidekit.support.errors import GuidekitError, NonFiniteError, crash, listing, out_of_memory
from guidekit.support.files import as_list

MOST_ROWS = 100_000
_NEEDS = {"sources": "rewritten texts, each with its source", "real": "real texts; give --corpus"}


class Scorer:
    """With no `metrics`, it uses every metric that is registered and has what it needs.

    `real` holds texts to measure against. With `has_sources`, the texts will be rewrites.
    """

    def __init__(
        self,
        judge: Judge,
        metrics: Spec | Iterable[Spec],
        registry: Registry,
        device: str,
        real: Sequence[str] = (),
        has_sources: bool = False,
    ) -> None:
        at_hand = {"real": bool(real), "sources": has_sources}
        specs = as_list(metrics) or [
            name
            for name, cls in registry.of_kind(Metric).items()
            if all(map(at_hand.get, cls.needs))
        ]
        self.metrics = [registry.create(spec, Metric) for spec in specs]
        chosen = {metric.name for metric in self.metrics}
        companions = dict.fromkeys(name for metric in self.metrics for name in metric.beside)
        self.metrics += [registry.create(name, Metric) for name in companions if name not in chosen]
        for metric in self.metrics:
            if missing := [need for need in metric.needs if not at_hand.get(need)]:
                raise GuidekitError(f"{metric.name} needs {_NEEDS.get(missing[0], missing[0])}")
        self.judge, self.device, self.real = judge, device, real

    def load_metrics(self) -> None:
        for metric in self.metrics:
            call_metric(metric, "load", self.device)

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
    measures, shape = call_metric(metric, "measure", judged), (len(judged.texts),)
    if not isinstance(measures, dict) or not all(isinstance(m, Measure) for m in measures.values()):
        raise GuidekitError(f"{metric.name}: measure must give a dict of names and Measure objects")
    for name, measure in measures.items():
        if not measure.totals.shape == measure.counts.shape == shape:
            raise GuidekitError(f"{metric.name}: {name} must have one number for each text")
        if not np.isfinite(measure.totals + measure.counts).all():
            raise NonFiniteError(f"{metric.name}: {name} holds NaN or infinity")
    return measures


def call_metric(metric: Metric, method: str, argument: object) -> object:
    try:
        return getattr(metric, method)(argument)
    except Exception as error:
        if out_of_memory(error) or isinstance(error, NoTargetsError):
            raise
        raise GuidekitError(f"{metric.name}: {crash(error)}") from error
