"""Draw tokens from logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Draw:
    """A (rows, places) token for each place, and the guided x0 that it was drawn from.

    `log_probabilities` come before the temperature and before any token is banned, as in LLaDA.
    """

    tokens: Tensor
    log_probabilities: Tensor

    @property
    def confidence(self) -> Tensor:
        """The (rows, places) probability of each drawn token."""
        return self.log_probabilities.gather(-1, self.tokens[..., None])[..., 0].exp()


def group_size(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def categorical(logits: Tensor, gumbel: Tensor) -> Tensor:
    """An exact draw from softmax(logits), given (..., 2, group_size) Gumbel noise.

    It draws a group of tokens, then a token of that group, so the noise is far smaller than the
    vocabulary. One uniform number against the cumulative sum would be smaller still, but rounding,
    which differs between batch shapes, would then change many draws.
    """
    size = gumbel.shape[-1]
    padded = pad(logits, (0, size**2 - logits.shape[-1]), value=-math.inf)
    groups = padded.unflatten(-1, (size, size))
    group = (groups.logsumexp(-1) + gumbel[..., 0, :]).argmax(-1)
    members = torch.take_along_dim(groups, group[..., None, None], -2)[..., 0, :]
    member = (members + gumbel[..., 1, :]).argmax(-1)
    return group * size + member
