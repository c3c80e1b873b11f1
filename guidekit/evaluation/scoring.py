"""A judge and metrics, loaded once, that score any number of sets of texts."""

from collections.abc import Iterable, Sequence

import numpy as np

from guidekit.evaluation.measure import Judged, Measure
from guidekit.models.judge import load_judge
from guidekit.plugin.base import Metric
from guidekit.plugin.registry import Registry, Spec
from guidekit.support.errors import GuidekitError, crash, out_of_memory
from guidekit.support.files import PathLike, as_list

MOST_ROWS = 100_000


class Scorer:
    """With no `metrics`, it uses every metric that is registered."""

    def __init__(
        self, judge: PathLike, metrics: Spec | Iterable[Spec], registry: Registry, device: str
    ) -> None:
        specs = as_list(metrics) or registry.of_kind(Metric)
        self.metrics = [registry.create(spec, Metric) for spec in specs]
        self.judge, self.device = load_judge(judge, device=device), device

    def load_metrics(self) -> None:
        for metric in self.metrics:
            call_metric(metric, "load", self.device)

    def judged(self, texts: Sequence[str], targets: Sequence[Sequence[float]]) -> Judged:
        """`targets` are in the order of the judge's labels."""
        scores = self.judge.score(texts).double().numpy()
        return Judged(list(texts), np.array(targets, float), scores, self.judge.labels)

    def measures(self, judged: Judged) -> dict[str, Measure]:
        return {k: v for metric in self.metrics for k, v in measured(metric, judged).items()}


def measured(metric: Metric, judged: Judged) -> dict[str, Measure]:
    measures, shape = call_metric(metric, "measure", judged), (len(judged.texts),)
    if not isinstance(measures, dict) or not all(isinstance(m, Measure) for m in measures.values()):
        raise GuidekitError(f"{metric.name}: measure must give a dict of names and Measure objects")
    for name, measure in measures.items():
        if not measure.totals.shape == measure.counts.shape == shape:
            raise GuidekitError(f"{metric.name}: {name} must have one number for each text")
        if not np.isfinite(measure.totals + measure.counts).all():
            raise GuidekitError(f"{metric.name}: {name} holds NaN or infinity")
    return measures


def call_metric(metric: Metric, method: str, argument: object) -> object:
    try:
        return getattr(metric, method)(argument)
    except Exception as error:
        if out_of_memory(error):
            raise
        raise GuidekitError(f"{metric.name}: {crash(error)}") from error
