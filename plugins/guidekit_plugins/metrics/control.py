"""How near the judge's scores are to the targets."""

import numpy as np

from guidekit import Judged, Measure, Metric


class Control(Metric):
    """MSE over the labels, cross-entropy −Σ target·log judged, and top-label accuracy."""

    name = "control"

    def measure(self, judged: Judged) -> dict[str, Measure]:
        targets, scores = judged.targets, judged.scores
        chosen = np.take_along_axis(targets, scores.argmax(1)[:, None], 1)[:, 0]
        return {
            "mse": Measure(np.square(targets - scores).mean(1)),
            "cross_entropy": Measure(-(targets * np.log(scores.clip(1e-12))).sum(1)),
            "accuracy": Measure(chosen == targets.max(1)),
        }


def metrics() -> list[type[Metric]]:
    return [Control]
