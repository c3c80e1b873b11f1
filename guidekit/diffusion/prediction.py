"""What a denoiser says of the clean text."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from guidekit.support.errors import GuidekitError


class Prediction:
    """`x0`, of shape (rows, length, dimensions), and token logits where there are any.

    A prediction is never changed: the `with_` methods make another. Logits may be given as a
    function, so that the vocabulary-sized tensor is made only if a plugin reads it.
    """

    def __init__(
        self,
        x0: Tensor,
        embeddings: Tensor,
        logits: Callable[[], Tensor] | None = None,
        noise_x0: Tensor | None = None,
    ) -> None:
        self.x0, self._embeddings, self._logits, self._noise_x0 = x0, embeddings, logits, noise_x0

    @property
    def has_logits(self) -> bool:
        return self._logits is not None

    @cached_property
    def logits(self) -> Tensor:
        """(rows, length, vocabulary), such that x0 = softmax(logits)·embeddings."""
        if self._logits is None:
            raise GuidekitError(
                "it needs token logits, and this prediction has none: the model gives none, "
                "or an earlier plugin set x0; give that one space=logits, if it has the option"
            )
        return self._logits()

    @property
    def noise_x0(self) -> Tensor:
        """The x0 from which the update takes its noise direction."""
        return self.x0 if self._noise_x0 is None else self._noise_x0

    def with_x0(self, x0: Tensor, *, noise_x0: Tensor | None = None) -> "Prediction":
        """This prediction with another x0, and so with no logits."""
        noise_x0 = self._noise_x0 if noise_x0 is None else noise_x0
        return Prediction(x0, self._embeddings, None, noise_x0)

    def with_logits(self, logits: Tensor) -> "Prediction":
        """This prediction with other logits, and the x0 that follows from them."""
        x0 = logits.softmax(-1) @ self._embeddings
        return Prediction(x0, self._embeddings, lambda: logits, self._noise_x0)


def closeness(x: Tensor, embeddings: Tensor) -> Tensor:
    """−‖x − e‖²/2 for each embedding e, up to a constant for each position."""
    return torch.nn.functional.linear(x, embeddings, -0.5 * embeddings.square().sum(-1))
