"""An entailment model as a judge of classes in plain words (Yin et al., 1909.00161)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from guidekit.models.judges.base import Judge, log_odds
from guidekit.models.judges.network import JudgeNetwork
from guidekit.models.windows import even_windows
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.labels import label_key


def entailment_output(network: JudgeNetwork) -> int | None:
    """The place of the output that means entailment, if the network has one."""
    names = [label_key(label) for label in network.labels]
    return next((place for place, name in enumerate(names) if name.startswith("entail")), None)


def hypothesis(label: str) -> str:
    """A class that ends with a full stop is a sentence already."""
    return label if label.endswith(".") else f"This text is about {label}."


@dataclass
class EntailmentJudge(Judge):
    """A text's score for a class is how surely it entails a sentence that names the class."""

    name: str
    labels: list[str]
    network: JudgeNetwork
    output: int

    def __post_init__(self) -> None:
        if len(self.labels) < 2:
            raise GuidekitError(f"--labels needs two classes or more for the judge {self.name}")
        for label in self.labels:
            if len(self.network.tokenizer.encode(hypothesis(label))) > self.network.limit // 2:
                raise GuidekitError(f"--labels: {brief(label)} is too long for {self.name}")

    @cached_property
    def digest(self) -> str:
        return self.network.digest([hypothesis(label) for label in self.labels])

    def score(self, texts: Sequence[str]) -> Tensor:
        by_class = [self._log_odds(texts, label) for label in self.labels]
        return torch.stack(by_class, -1).softmax(-1)

    def reward(self, texts: Sequence[str], targets: Tensor) -> Tensor:
        """Each class costs a pass, so only those that a text's target names are asked about."""
        rewards = torch.zeros(len(texts))
        for label, weights in zip(self.labels, targets.T, strict=True):
            rows = weights.nonzero()[:, 0]
            rewards[rows] += weights[rows] * self._log_odds([texts[row] for row in rows], label)
        return rewards

    def _log_odds(self, texts: Sequence[str], label: str) -> Tensor:
        network = self.network
        windows = even_windows(network.tokenizer, texts, network.limit, hypothesis(label))
        return log_odds(network.probabilities(windows, len(texts))[:, self.output])
