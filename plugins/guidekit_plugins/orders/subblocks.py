"""The decoding of Fast-dLLM v2, 2509.26328."""

import math

from torch import Tensor

from guidekit import Draw, Order, Step, option
from guidekit_plugins.orders.threshold import Threshold


class Subblocks(Threshold):
    """A block's first token alone, then each of its sub-blocks in turn, as `threshold` would."""

    name = "subblocks"
    size: int = option(8, "the tokens in a sub-block", low=1)

    def score(self, step: Step, draw: Draw) -> Tensor:
        block = step.run.settings.block or step.length
        free_before = (step.free.cumsum(-1) - 1).gather(1, step.places)
        in_block = (free_before - step.shape.first_block) % block

        # Each place's turn is where its sub-block begins. The first token comes just before.
        turn = free_before - in_block % self.size - (in_block == 0) / 2
        first_turn = turn.where(step.changing, step.length).amin(-1, keepdim=True)
        return draw.confidence.where(turn == first_turn, -math.inf)


def orders() -> list[type[Order]]:
    return [Subblocks]
