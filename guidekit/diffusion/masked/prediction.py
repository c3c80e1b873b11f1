"""A prediction of the clean tokens."""

from copy import copy

from torch import Tensor

from guidekit.diffusion.prediction import Prediction
from guidekit.support.errors import GuidekitError

# Mixing subtracts log-probabilities, and ∞ − ∞ is NaN. Real networks stay far above this.
FLOOR = -100.0
_BAN = -1e4  # a logit this low stands for −∞, as −1e9 and the lowest float often do


class TokenPrediction(Prediction):
    """x0 is (rows, places, vocabulary) log-probabilities, and serves as the logits too.

    x0 stays finite, so `banned` marks the tokens that no temperature or scale may bring back.
    """

    def __init__(self, logits: Tensor, banned: Tensor | None = None) -> None:
        if banned is not None:
            logits = logits.masked_fill(banned, _BAN)
        x0 = logits.log_softmax(-1)
        self.x0 = x0.clamp(min=FLOOR) if x0.requires_grad else x0.clamp_(min=FLOOR)
        self.banned = banned

    @property
    def logits(self) -> Tensor:
        return self.x0

    def with_x0(self, x0: Tensor, *, noise_x0: Tensor | None = None) -> Prediction:
        if noise_x0 is not None:
            raise GuidekitError("noise_x0 is for the continuous process")
        return self.with_logits(x0)

    def with_logits(self, logits: Tensor) -> Prediction:
        return TokenPrediction(logits, self._banned_or(logits <= _BAN))

    def without(self, tokens: Tensor) -> Prediction:
        return TokenPrediction(self.x0, self._banned_or(tokens.expand_as(self.x0)))

    def _banned_or(self, more: Tensor) -> Tensor:
        return more if self.banned is None else self.banned | more

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        """The covariance under this prediction, since a constant added to logits means nothing."""
        p = self.x0.exp()
        a = a - (p * a).sum(-1, keepdim=True)
        b = b - (p * b).sum(-1, keepdim=True)
        return (p * a * b).sum(-1, keepdim=True)

    def take(self, rows: Tensor) -> Prediction:
        taken = copy(self)  # the rows are normalised already
        taken.x0 = self.x0[rows]
        taken.banned = None if self.banned is None else self.banned[rows]
        return taken
