"""What the uniform process shows to plugins, besides what every process does."""

from dataclasses import dataclass

from torch import Tensor

from guidekit.diffusion.discrete.step import DiscreteStep
from guidekit.models.codec import MASK


class UniformStep(DiscreteStep):
    """Its `length` is rounded up to whole canvases, and the text is cut at `limit`."""

    limit: int
    canvas: range  # the places in hand
    temperature: float
    writing: Tensor  # (rows,), False once a row has finished this canvas, or its text
    draft: Tensor  # (rows, canvas), the likeliest tokens of the step before
    stable_for: Tensor  # (rows,), the steps in which that draft has not changed

    @property
    def settled(self) -> Tensor:
        tokens = self.x_t[:, : self.limit].clone()
        tokens[:, self.canvas.start :] = MASK
        return tokens

    @property
    def drawable(self) -> Tensor:
        return self.changing & (self.places < self.limit)


@dataclass(frozen=True)
class Acceptance:
    """A move. `state` is the next state before any edit."""

    state: Tensor
    opened: Tensor  # (rows, length), where this step accepted a token
    clean: Tensor  # (rows, length), where `state` holds no noise

    # As in the next step, if it has the same canvas.
    writing: Tensor
    draft: Tensor
    stable_for: Tensor
