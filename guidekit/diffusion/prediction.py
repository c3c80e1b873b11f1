"""What a denoiser says of the clean text, in any process."""

from abc import ABC, abstractmethod

from torch import Tensor

from guidekit.support.errors import GuidekitError


class Prediction(ABC):
    """`x0` is (rows, places, size), in the space where guidance is linear.

    It holds mean embeddings in the continuous process, and log-probabilities in the masked one.
    A prediction is never changed: the `with_` methods make another.
    """

    x0: Tensor
    banned: Tensor | None = None  # shaped like x0, and True for a token that is never drawn

    @property
    def has_logits(self) -> bool:
        return True

    @property
    @abstractmethod
    def logits(self) -> Tensor:
        """(rows, places, vocabulary) token logits."""

    @property
    def noise_x0(self) -> Tensor:
        """The x0 from which a continuous update takes its noise direction."""
        return self.x0

    @abstractmethod
    def with_x0(self, x0: Tensor, *, noise_x0: Tensor | None = None) -> "Prediction":
        """This prediction with another x0."""

    @abstractmethod
    def with_logits(self, logits: Tensor) -> "Prediction":
        """This prediction with other logits, and the x0 that follows from them."""

    def without(self, tokens: Tensor) -> "Prediction":
        """This prediction with more tokens banned, by a mask that broadcasts to x0."""
        raise GuidekitError("only a prediction of tokens can ban some, and this is of embeddings")

    @abstractmethod
    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        """The (rows, places, 1) inner product of two tensors that are shaped like x0."""

    @abstractmethod
    def take(self, rows: Tensor) -> "Prediction":
        """The prediction for these rows."""
