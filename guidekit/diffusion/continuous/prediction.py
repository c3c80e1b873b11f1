"""A prediction of the clean embeddings."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor
from torch.nn.functional import linear

from guidekit.diffusion.prediction import Prediction
from guidekit.support.errors import GuidekitError


class EmbeddingPrediction(Prediction):
    """x0 = softmax(logits)·embeddings, where there are logits.

    They are given as a function, so that a vocabulary-sized tensor is made only if it is read.
    """

    def __init__(
        self,
        x0: Tensor,
        embeddings: Tensor,
        logits: Callable[[], Tensor] | None = None,
        noise_x0: Tensor | None = None,
    ) -> None:
        self.x0 = x0
        self._embeddings = embeddings
        self._logits = logits
        self._noise_x0 = noise_x0

    @property
    def has_logits(self) -> bool:
        return self._logits is not None

    @cached_property
    def logits(self) -> Tensor:
        if self._logits is None:
            raise GuidekitError(
                "it needs token logits, and this prediction has none: the model gives none, "
                "or an earlier plugin set x0; give that one space=logits, if it has the option"
            )
        return self._logits()

    @property
    def noise_x0(self) -> Tensor:
        return self.x0 if self._noise_x0 is None else self._noise_x0

    def with_x0(self, x0: Tensor, *, noise_x0: Tensor | None = None) -> Prediction:
        noise_x0 = self._noise_x0 if noise_x0 is None else noise_x0
        return EmbeddingPrediction(x0, self._embeddings, None, noise_x0)

    def with_logits(self, logits: Tensor) -> Prediction:
        x0 = logits.softmax(-1) @ self._embeddings
        return EmbeddingPrediction(x0, self._embeddings, lambda: logits, self._noise_x0)

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    def take(self, rows: Tensor) -> Prediction:
        logits = (lambda: self.logits[rows]) if self.has_logits else None
        noise_x0 = None if self._noise_x0 is None else self._noise_x0[rows]
        return EmbeddingPrediction(self.x0[rows], self._embeddings, logits, noise_x0)


def closeness(x: Tensor, embeddings: Tensor) -> Tensor:
    """−‖x − e‖²/2 for each embedding e, up to a constant for each position."""
    return linear(x, embeddings, -0.5 * embeddings.square().sum(-1))
