"""How near the judge's scores are to the targets."""

from typing import ClassVar

import numpy as np

from guidekit import About, Judged, Measure, Metric

_ROUNDING = 1e-3  # by which a target's weights may miss a sum of 1


class Control(Metric):
    """MSE, cross-entropy −Σ target·log judged, and accuracy. Free labels do not count."""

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
        "score": About(
            "Score", "The mean of a judge that gives one number. Higher is better.", role="control"
        ),
        "accuracy": About(
            "Accuracy",
            "Share of texts whose top label is the target's, or is not one to avoid. On a "
            "multi-label judge, each label that the target names must be on its side of 0.5.",
            role="control",
        ),
    }

    def measure(self, judged: Judged) -> dict[str, Measure]:
        if judged.is_reward:
            return {"score": Measure(judged.scores[:, 0])}
        targets, scores = judged.targets, judged.scores
        fit = multi_label_fit if judged.kind == "multi-label" else single_label_fit
        cross_entropy, hits = fit(targets, scores)
        return {
            "mse": Measure(np.nanmean(np.square(targets - scores), 1)),
            "cross_entropy": Measure(cross_entropy),
            "accuracy": Measure(hits),
        }


def multi_label_fit(targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each text's cross-entropy, and whether it is on target. Each label is a yes or a no."""
    terms = _surprise(targets, scores) + _surprise(1 - targets, 1 - scores)
    missed = ((targets > 0.5) & (scores <= 0.5)) | ((targets < 0.5) & (scores > 0.5))
    return np.nansum(terms, 1), missed.sum(1) == 0


def single_label_fit(targets: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for one label a text. What a target leaves goes to its free labels, and to none."""
    free = np.isnan(targets)
    rest = 1 - np.nansum(targets, 1)
    rest[rest < _ROUNDING] = 0
    rest_score = 1 - np.where(free, 0, scores).sum(1)
    cross_entropy = np.nansum(_surprise(targets, scores), 1) + _surprise(rest, rest_score)

    wanted = np.column_stack([np.where(free, rest[:, None], targets), rest])
    top = np.column_stack([scores, 1 - scores.sum(1)]).argmax(1)
    return cross_entropy, wanted[np.arange(len(top)), top] == wanted.max(1)


def _surprise(targets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return -targets * np.log(scores.clip(1e-12))


def metrics() -> list[type[Metric]]:
    return [Control]
