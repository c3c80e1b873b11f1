"""An entailment model as a judge of classes in plain words (Yin et al., 1909.00161)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from guidekit.models.judges.base import Judge, separate_reward
from guidekit.models.judges.network import JudgeNetwork
from guidekit.models.scorers.windows import even_windows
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
    """A text's score for a class is the probability that it entails a sentence naming the class.

    Each class is a question of its own, so a text may be of several, or of none.
    """

    name: str
    labels: list[str]
    network: JudgeNetwork
    output: int

    def __post_init__(self) -> None:
        self.kind = "multi-label"
        for label in self.labels:
            if len(self.network.tokenizer.encode(hypothesis(label))) > self.network.limit // 2:
                raise GuidekitError(f"--labels: {brief(label)} is too long for {self.name}")

    @cached_property
    def digest(self) -> str:
        return self.network.digest([self.kind, *map(hypothesis, self.labels)])

    @cached_property
    def source(self) -> str:
        return self.network.digest([])

    def score(self, texts: Sequence[str]) -> Tensor:
        return torch.stack([self._entailed(texts, label) for label in self.labels], -1)

    def reward(self, texts: Sequence[str], targets: Tensor) -> Tensor:
        """Each class costs a pass, so only those that a text's target names are asked about."""
        asked = zip(self.labels, targets.isnan().T.tolist(), strict=True)
        scores = [self._entailed(texts, label, is_free) for label, is_free in asked]
        return separate_reward(torch.stack(scores, -1), targets)

    def _entailed(self, texts: Sequence[str], label: str, is_free: Sequence[bool] = ()) -> Tensor:
        """A text for which the class is free is not read, and gets NaN."""
        network = self.network
        windows = even_windows(network.tokenizer, texts, network.limit, hypothesis(label))
        windows = [window for window in windows if not (is_free and is_free[window.text])]
        return network.probabilities(windows, len(texts))[:, self.output]
