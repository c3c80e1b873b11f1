"""What the masked process shows to plugins, besides what every process does."""

from dataclasses import dataclass

from torch import Tensor

from guidekit.diffusion.discrete.step import DiscreteStep
from guidekit.models.codec import MASK
from guidekit.models.prediction import Prediction

_FURTHER_DRAW = -1  # noise by which neither the order nor another plugin has chosen


class MaskedStep(DiscreteStep):
    reached: Tensor  # (rows, length), the free places up to the end of the block in hand
    eligible: Tensor  # (rows, length), the masks that an order chooses from
    due: Tensor  # (rows,), how many of them the schedule opens in this step

    @property
    def settled(self) -> Tensor:
        return self.x_t

    @property
    def drawable(self) -> Tensor:
        masks = ((self.x_t == MASK) & self.reached).gather(1, self.places)
        return masks & self.changing.any(-1, keepdim=True)

    def open(self, masks: Tensor, state: Tensor, prediction: Prediction) -> Tensor:
        """The state with tokens drawn at these (rows, length) masks, as the loop draws its own."""
        changing = masks.gather(1, self.places)
        further = self.replace(x_t=state, eligible=masks, changing=changing, due=masks.sum(-1))
        return further.redraw(prediction, _FURTHER_DRAW)


@dataclass(frozen=True)
class Unmasking:
    """A move. Each tensor is (rows, length).

    `state` is the next state before any edit, `opened` marks the masks that this step opened, and
    `confidence` is the probability of the token there.
    """

    state: Tensor
    opened: Tensor
    confidence: Tensor
