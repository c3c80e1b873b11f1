"""Draw tokens from logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from guidekit.diffusion.masked import MASK


@dataclass(frozen=True)
class Draw:
    """A (rows, places) token for each place, and the guided x0 that it was drawn from.

    `log_probabilities` come before any ban, penalty or temperature, as in LLaDA.
    """

    tokens: Tensor
    log_probabilities: Tensor

    @property
    def confidence(self) -> Tensor:
        """The (rows, places) probability of each drawn token."""
        return self.log_probabilities.gather(-1, self.tokens[..., None])[..., 0].exp()


def present_tokens(state: Tensor, vocabulary: int) -> Tensor:
    """A (rows, vocabulary) mask of the tokens that are visible in each row."""
    columns = state.where(state != MASK, vocabulary)  # masks go to a spare last column
    present = state.new_zeros(len(state), vocabulary + 1, dtype=torch.bool)
    return present.scatter_(1, columns, True)[:, :vocabulary]


def truncated(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Keep the k likeliest tokens, and of those the fewest that hold a share p of their weight."""
    vocabulary = logits.shape[-1]
    if top_k is None and top_p in (None, 1):
        return logits
    best = logits.topk(min(top_k or vocabulary, vocabulary)).values
    lowest_kept = best[..., -1:]
    if top_p is not None and top_p < 1:
        too_little = best.softmax(-1).cumsum(-1)[..., :-1] < top_p
        lowest_kept = best.gather(-1, too_little.sum(-1, keepdim=True))
    return logits.masked_fill(logits < lowest_kept, -math.inf)


def group_size(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def categorical(logits: Tensor, gumbel: Tensor) -> Tensor:
    """An exact draw from softmax(logits), given (..., 2, group_size) Gumbel noise.

    It draws a group of tokens, then a token of that group, so the noise is far smaller than the
    vocabulary. One uniform number against the cumulative sum would be smaller still, but rounding,
    which differs between batch shapes, would then change many draws.
    """
    size, vocabulary = gumbel.shape[-1], logits.shape[-1]
    totals = _group_totals(logits, size)
    group = (totals + gumbel[..., 0, : totals.shape[-1]]).argmax(-1, keepdim=True)

    tokens = group * size + torch.arange(size, device=logits.device)
    members = logits.gather(-1, tokens.clamp(max=vocabulary - 1))
    members = members.masked_fill(tokens >= vocabulary, -math.inf)
    member = (members + gumbel[..., 1, :]).argmax(-1)
    return group[..., 0] * size + member


def _group_totals(logits: Tensor, size: int) -> Tensor:
    """The log of each group's weight. The last group has the tokens that are left."""
    whole = (logits.shape[-1] - 1) // size
    groups = logits[..., : whole * size].unflatten(-1, (whole, size))
    last = logits[..., whole * size :]
    return torch.cat([groups.logsumexp(-1), last.logsumexp(-1, keepdim=True)], -1)
