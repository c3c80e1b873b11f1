"""A Python function as a judge."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guidekit.models.judges.base import Judge
from guidekit.support.errors import GuidekitError, NonFiniteError, brief, plugin_errors

ScoreFunction = Callable[[list[str]], Any]
_ONE_SCORE = "score"


class FunctionJudge(Judge):
    """The function takes a list of texts, and gives one of these for each.

    A number: any reward, with higher as better. Its one label is `score` unless named.
    Weights of labels, in a dict or in the order of `labels`: each text's are made to sum to 1.
    """

    def __init__(self, function: ScoreFunction, labels: list[str]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self.labels = labels or self._labels_of(self._call(["A trial text."])[0])

    @cached_property
    def digest(self) -> str:
        """Nothing shows whether a function has changed, so no stored score counts as its own."""
        return secrets.token_hex(8)

    def score(self, texts: Sequence[str]) -> Tensor:
        if not texts:
            return torch.zeros(0, len(self.labels))
        scores = torch.stack([self._vector(row) for row in self._call(list(texts))])
        if not scores.isfinite().all():
            raise NonFiniteError(f"the judge {self.name} gave NaN or infinity")
        if len(self.labels) == 1:
            return scores
        if (scores < 0).any():
            raise GuidekitError(f"the judge {self.name} gave a weight below 0; give probabilities")
        totals = scores.sum(-1, keepdim=True)
        return (scores / totals).where(totals > 0, 1 / len(self.labels))

    def reward(self, texts: Sequence[str], targets: Tensor) -> Tensor:
        if len(self.labels) == 1:
            return self.score(texts)[:, 0]
        return super().reward(texts, targets)

    def _call(self, texts: list[str]) -> list[Any]:
        with plugin_errors(f"the judge {self.name}"):
            found = self._function(texts)
            rows = found.tolist() if hasattr(found, "tolist") else list(found)
            if len(rows) != len(texts):
                raise GuidekitError(f"it gave {len(rows)} scores for {len(texts)} texts")
        return rows

    def _labels_of(self, row: Any) -> list[str]:
        if isinstance(row, Mapping):
            return [str(label) for label in row]
        if np.size(row) == 1:
            return [_ONE_SCORE]
        raise GuidekitError(f"the judge {self.name} gives several scores; name them with labels")

    def _vector(self, row: Any) -> Tensor:
        try:
            values = [row[label] for label in self.labels] if isinstance(row, Mapping) else row
            return torch.as_tensor(values, dtype=torch.float32).reshape(len(self.labels))
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise GuidekitError(
                f"the judge {self.name} must give each text a number for each of "
                f"{brief(self.labels)}, not {brief(row)}"
            ) from None
