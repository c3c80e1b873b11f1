"""The checks of metrics."""

from copy import deepcopy

import numpy as np

from guidekit.conformance.names import REPEATS, UNCHANGED, Checks
from guidekit.conformance.stand_ins import scorer_stand_ins
from guidekit.evaluation.measure import Judged
from guidekit.evaluation.metric import Metric
from guidekit.evaluation.scoring import measured
from guidekit.models.model import Model
from guidekit.support.errors import plugin_errors

_TEXTS = ["Tom was glad, so glad.", "", "Zoë lost her keys. She cried.", "No"]
_REAL = ["It rained.", "Bo won a cup.", "Yes"]


def metric_checks(metric: Metric, model: Model) -> Checks:
    targets, scores = np.random.default_rng(0).dirichlet(
        np.ones(len(model.labels)), (2, len(_TEXTS))
    )
    original = Judged(
        _TEXTS,
        targets,
        scores,
        model.labels,
        _TEXTS[::-1],
        _REAL,
        inputs=[dict.fromkeys(metric.needs, "No") for _ in _TEXTS],
    )
    with scorer_stand_ins(model), plugin_errors(metric.name):
        metric.load(str(model.device))

    def totals(judged: Judged) -> dict[str, list[float]]:
        return {name: measure.totals.tolist() for name, measure in measured(metric, judged).items()}

    def repeats() -> str | None:
        same = totals(deepcopy(original)) == totals(deepcopy(original))
        return None if same else "two runs differ"

    def unchanged() -> str | None:
        judged = deepcopy(original)
        totals(judged)
        same_arrays = np.array_equal(judged.targets, targets) and np.array_equal(
            judged.scores, scores
        )
        return (
            None if same_arrays and judged.texts == _TEXTS else "measure changes what it is given"
        )

    return {REPEATS: repeats, UNCHANGED: unchanged}
