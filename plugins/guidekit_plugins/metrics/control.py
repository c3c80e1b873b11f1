"""How near the judge's scores are to the targets."""

from typing import ClassVar

import numpy as np

from guidekit import About, Judged, Measure, Metric


class Control(Metric):
    """MSE over the labels, cross-entropy −Σ target·log judged, and top-label accuracy."""

    name = "control"
    about: ClassVar = {
        "mse": About(
            "MSE",
            "Mean squared difference between the target and the judge's scores. Lower is better.",
            role="loss",
        ),
        "cross_entropy": About(
            "Cross-entropy",
            "−Σ target·log score. Lower is better; a soft target keeps it above 0.",
            headline=False,
            role="loss",
        ),
        "score": About("Score", "The mean of a judge that gives one number. Higher is better."),
        "accuracy": About(
            "Top label", "Share of texts whose highest score is for the target's highest label."
        ),
    }

    def measure(self, judged: Judged) -> dict[str, Measure]:
        if len(judged.labels) == 1:  # a function that gives one number
            return {"score": Measure(judged.scores[:, 0])}
        targets, scores = judged.targets, judged.scores
        chosen = np.take_along_axis(targets, scores.argmax(1)[:, None], 1)[:, 0]
        return {
            "mse": Measure(np.square(targets - scores).mean(1)),
            "cross_entropy": Measure(-(targets * np.log(scores.clip(1e-12))).sum(1)),
            "accuracy": Measure(chosen == targets.max(1)),
        }


def metrics() -> list[type[Metric]]:
    return [Control]
