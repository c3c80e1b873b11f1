"""Several left-to-right writers, each in its own part of the text."""

import torch
from torch import Tensor

from guidekit import MaskedStep, Order


class Streams(Order):
    """From left to right in several parts at once, one part for each token that a step opens.

    A token that is squeezed between two written ones often breaks the grammar. Here only the last
    of each part is. A step with a token to spare takes it from the end of the text.
    """

    name = "streams"

    def priority(self, step: MaskedStep) -> Tensor:
        device = step.x_t.device
        parts = max(1, round(step.free_count / step.steps))

        # Cut each row's masks into equal parts. The last parts are the longer ones.
        ranks = step.eligible.cumsum(-1) - 1
        masks = step.eligible.sum(-1, keepdim=True)
        starts = torch.arange(parts, device=device) * masks // parts
        starts_a_part = (ranks[:, :, None] == starts[:, None, :]).any(-1)

        # Every start outranks every other mask. Among equals, the one further right goes first.
        return starts_a_part * step.length + torch.arange(step.length, device=device)


def orders() -> list[type[Order]]:
    return [Streams]
