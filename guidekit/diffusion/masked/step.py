"""What the masked process shows to plugins, besides what every process does."""

from dataclasses import dataclass

from torch import Tensor

from guidekit.hooks.step import Step


class MaskedStep(Step):
    eligible: Tensor  # (rows, length), the masks that an order chooses from
    due: Tensor  # (rows,), how many of them the schedule opens in this step


@dataclass(frozen=True)
class Unmasking:
    """A move. Each tensor is (rows, length).

    `state` is the next state before any edit, `opened` marks the masks that this step opened, and
    `confidence` is the probability of the token there.
    """

    state: Tensor
    opened: Tensor
    confidence: Tensor
