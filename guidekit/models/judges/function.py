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
from guidekit.support.labels import ROUNDING

ScoreFunction = Callable[[list[str]], Any]
_ONE_SCORE = "score"


class FunctionJudge(Judge):
    """The function takes a list of texts, and gives one of these for each.

    A number: any reward, with higher as better. Its one label is `score` unless named.
    A number for each label, in a dict or in the order of `labels`. Fractions up to 1 are
    probabilities. Whole numbers, and any above 1, are weights, and are made to sum to 1.
    With `multi_label`, each number is a probability of its own.
    """

    def __init__(
        self, function: ScoreFunction, labels: list[str], multi_label: bool = False
    ) -> None:
        self._function = function
        self._gave_large = self._gave_fractions = False
        self.name = getattr(function, "__name__", type(function).__name__)
        self.labels = labels or self._labels_of(self._call(["A trial text."])[0])
        if multi_label:
            self.kind = "multi-label"
        elif len(self.labels) == 1:
            self.kind = "reward"

    @cached_property
    def digest(self) -> str:
        """Nothing shows whether a function has changed, so no stored score counts as its own."""
        return secrets.token_hex(8)

    @property
    def source(self) -> int:
        return id(self._function)

    def score(self, texts: Sequence[str]) -> Tensor:
        if not texts:
            return torch.zeros(0, len(self.labels))
        scores = torch.stack([self._vector(row) for row in self._call(list(texts))])
        if not scores.isfinite().all():
            raise NonFiniteError(f"the judge {self.name} gave NaN or infinity")
        if self.kind == "reward":
            return scores
        if (scores < 0).any():
            raise GuidekitError(f"the judge {self.name} gave a weight below 0; give probabilities")
        if self.kind == "single-label":
            return self._as_probabilities(scores)
        if (scores > 1).any():
            raise GuidekitError(f"the judge {self.name} gave a probability above 1")
        return scores

    def _as_probabilities(self, scores: Tensor) -> Tensor:
        totals = scores.sum(-1, keepdim=True)
        are_large = (scores > 1).any(-1, keepdim=True)
        are_weights = are_large | (scores == scores.round()).all(-1, keepdim=True)
        # Small weights look like probabilities, so a function that gives both cannot be read.
        self._gave_large |= bool(are_large.any())
        self._gave_fractions |= bool((~are_weights & ((totals - 1).abs() > ROUNDING)).any())
        if self._gave_large and self._gave_fractions:
            raise GuidekitError(
                f"the judge {self.name} gave one text weights above 1, and another what look like "
                "probabilities; divide each text's weights by their sum"
            )
        return (scores / totals).where(are_weights & (totals > 0), scores)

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
