"""ReMDM, 2503.00307."""

import math
from typing import Literal

import torch
from torch import Tensor

from guidekit import MASK, Guidance, Step, Unmasking, option


class Remask(Guidance):
    """Mask written tokens again with probability σ, so that the model can mend them.

    The next step opens as many more. It works best with more --steps than tokens.
    """

    name = "remask"
    processes = ("masked",)
    scale: float = option(0.02, "η, as the rule uses it; 0 is off", low=0, high=1)
    rule: Literal["cap", "rescale", "confidence"] = option(
        "cap", "σ is min(η, σmax); η·σmax; or σmax shared out by how unsure each token was"
    )

    def edit_state(self, step: Step, state: Tensor, move: Unmasking) -> Tensor | None:
        earlier = step.store.get("confidence", torch.zeros_like(move.confidence))
        confidence = step.store["confidence"] = move.confidence.where(move.opened, earlier)
        if step.last or not step.weight * self.scale:
            return None

        written = step.free & (step.x_t != MASK)
        # No more can be masked than the next level has room for.
        most = min(1.0, step.next_level.sigma / max(step.level.alpha, 1e-9))
        sigma: float | Tensor
        if self.rule == "cap":
            sigma = min(self.scale, most)
        elif self.rule == "rescale":
            sigma = self.scale * most
        else:
            sigma = most * (-confidence).where(written, -math.inf).softmax(-1).nan_to_num()
        chosen = written & (step.uniform("remask", step.length) < step.weight * sigma)
        return state.masked_fill(chosen, MASK)


def guidance_methods() -> list[type[Guidance]]:
    return [Remask]
