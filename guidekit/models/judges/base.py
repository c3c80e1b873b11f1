"""What every judge offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from guidekit.support.labels import label_index

_NEAREST = 1e-6  # to a probability of 0 or 1, beyond which float32 tells nothing apart


class Judge(ABC):
    """Scores texts, however long. `arguments` load it again, if it can be loaded by name."""

    name: str
    labels: list[str]
    arguments: dict[str, Any] | None = None

    @property
    @abstractmethod
    def digest(self) -> str:
        """Tells this judge's scores from any other's."""

    @abstractmethod
    def score(self, texts: Sequence[str]) -> Tensor:
        """(texts, labels) probabilities on the CPU."""

    def reward(self, texts: Sequence[str], targets: Tensor) -> Tensor:
        """How well each text fits its row of (texts, labels) targets. Higher is better.

        For a target of one label it is that label's log-odds, which go on rising where a
        probability is flat. For a mix of labels, exp(−KL) takes the probability's place.
        """
        log_scores = self.score(texts).clamp(min=_NEAREST).log()
        divergence = (torch.xlogy(targets, targets) - targets * log_scores).sum(-1)
        return log_odds((-divergence).exp())

    def places(self, labels: Iterable[str], where: str) -> list[int]:
        """The column of the scores for each label, matched by name."""
        where = f"{where}, scored by the judge {self.name}"
        return [label_index(name, self.labels, where) for name in labels]


def log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.logit(_NEAREST)
