"""What every judge offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from guidekit.support.errors import GuidekitError, brief
from guidekit.support.labels import NONE, ROUNDING, as_vector, label_index, label_key, named_weights

Kind = Literal["single-label", "multi-label", "reward"]
_NEAREST = 1e-6  # to a probability of 0 or 1, beyond which float32 tells nothing apart


class Judge(ABC):
    """Scores texts, however long. `arguments` load it again, if it can be loaded by name.

    A single-label judge's scores sum to 1, or to less unless it is `exhaustive`. A multi-label
    judge's are separate probabilities. A reward is one number of any size.
    In a target, NaN marks a free label, whose score does not matter.
    """

    name: str
    labels: list[str]
    kind: Kind = "single-label"
    exhaustive: bool = False
    arguments: dict[str, Any] | None = None
    files_digest: str | None = None  # of a local network's config and tokenizer

    @property
    @abstractmethod
    def digest(self) -> str:
        """Tells this judge's scores from any other's."""

    @property
    def source(self) -> Hashable:
        """Equal for judges that share a network or a function, whatever their labels."""
        return self.digest

    @abstractmethod
    def score(self, texts: Sequence[str]) -> Tensor:
        """(texts, labels) probabilities on the CPU."""

    def reward(self, texts: Sequence[str], targets: Tensor) -> Tensor:
        """How well each text fits its row of (texts, labels) targets. Higher is better.

        It is the log-odds that the target is met, which go on rising where a probability is flat.
        For a mix of labels, exp(−KL) takes the probability's place.
        """
        scores = self.score(texts)
        if self.kind == "reward":
            return scores[:, 0].where(targets[:, 0] > 0, -scores[:, 0])
        if self.kind == "multi-label":
            return separate_reward(scores, targets)
        return single_label_reward(scores, targets)

    def scores_by_name(self, texts: Sequence[str]) -> list[dict[str, float]]:
        """Each text's scores, with what they leave for `none` where they leave anything."""
        scores = self.score(texts)
        rows = [dict(zip(self.labels, row, strict=True)) for row in scores.tolist()]
        if self.target_names != self.labels:
            for row, rest in zip(rows, (1 - self._chance_of_some(scores)).tolist(), strict=True):
                if rest > ROUNDING:
                    row[NONE] = rest
        return rows

    def _chance_of_some(self, scores: Tensor) -> Tensor:
        """Labels that can go together mostly do, so the likeliest one speaks for them all."""
        return scores.amax(-1) if self.kind == "multi-label" else scores.sum(-1)

    def knows(self, name: str) -> bool:
        """Whether a target may name it."""
        return label_key(name) in map(label_key, self.target_names)

    def check_knows(self, names: Sequence[str], where: str) -> None:
        for name in names:
            label_index(name, self.target_names, f"{where}, scored by the judge {self.name}")

    def target_vector(self, target: Any, where: str) -> list[float]:
        """A bare label, or weights by name, in the order of `labels`."""
        weights = named_weights(target, self.target_names, where)
        if self.kind == "multi-label":
            _check_probabilities(weights, where)
        elif not any(weights.values()):
            return self._away_from(weights, where)
        row = torch.tensor([list(weights.values())], dtype=torch.float64)
        vector = self.aligned(row, list(weights), where)[0].tolist()

        may_leave_a_rest = self.kind == "single-label" and not self.exhaustive
        if self.kind == "multi-label" or (may_leave_a_rest and sum(vector) <= 1):
            return vector
        return as_vector(dict(zip(self.labels, vector, strict=True)), self.labels, where)

    def _away_from(self, weights: dict[str, float], where: str) -> list[float]:
        """Any label but these will do."""
        if weights.keys() - self.labels:
            raise _no_label_named(where)
        if self.exhaustive and len(weights) == len(self.labels):
            raise GuidekitError(f"{where}: every text has one of these labels, so not all can be 0")
        return [weights.get(label, math.nan) for label in self.labels]

    def aligned(self, targets: Tensor, names: Sequence[str], where: str) -> Tensor:
        """(rows, labels) targets from (rows, names) ones, such as a model's.

        Weights that hold `none` are a row of `label`, which training may have scaled to sum to 1.
        That scaling is undone.
        """
        columns = [label_index(name, self.target_names, where) for name in names]
        unnamed = math.nan if self.kind == "multi-label" else 0.0
        wide = targets.new_full((len(targets), len(self.labels) + 1), unnamed)
        wide[:, columns] = targets
        own, none = wide[:, :-1], wide[:, -1]
        if len(self.labels) not in columns:
            return own
        own = own.nan_to_num()
        totals = self._chance_of_some(own) + none
        if not totals.all():
            raise _no_label_named(where)
        return own / totals[:, None]

    def places(self, labels: Sequence[str], where: str) -> list[int]:
        """The column of the scores for each label, matched by name."""
        where = f"{where}, scored by the judge {self.name}"
        return [label_index(name, self.labels, where) for name in labels]

    @property
    def target_names(self) -> list[str]:
        """The labels, and `none` where a text may have none of them."""
        has_its_own = NONE in map(label_key, self.labels)
        if self.exhaustive or self.kind == "reward" or has_its_own:
            return self.labels
        return [*self.labels, NONE]


def single_label_reward(scores: Tensor, targets: Tensor) -> Tensor:
    """The free labels and "none" count as one more class, which gets the rest of the target."""
    rest = 1 - targets.nansum(-1)
    rest_score = 1 - scores.where(~targets.isnan(), 0).sum(-1)
    divergence = _kl_terms(targets, scores).nansum(-1)
    divergence += _kl_terms(rest.where(rest > ROUNDING, 0), rest_score)
    return log_odds((-divergence).exp())


def separate_reward(scores: Tensor, targets: Tensor) -> Tensor:
    """The reward where each label that a target names is a yes or a no of its own."""
    scores, targets = scores.double(), targets.double()
    divergence = (_kl_terms(targets, scores) + _kl_terms(1 - targets, 1 - scores)).nansum(-1)
    return log_odds((-divergence).exp()).float()


def log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.logit(_NEAREST)


def _kl_terms(targets: Tensor, scores: Tensor) -> Tensor:
    """t·log(t/s), which is NaN for a free label."""
    return torch.xlogy(targets, targets) - targets * scores.clamp(min=_NEAREST).log()


def _no_label_named(where: str) -> GuidekitError:
    return GuidekitError(f"{where}: {NONE}=0 needs a label with a weight above 0 beside it")


def _check_probabilities(weights: dict[str, float], where: str) -> None:
    for name, weight in weights.items():
        if weight > 1:
            raise GuidekitError(
                f"{where}: each label of a multi-label judge has a probability of its own, "
                f"so {brief(name)} must be from 0 to 1, not {weight:g}"
            )
