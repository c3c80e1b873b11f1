"""ReMDM, 2503.00307."""

import math
from typing import Literal

import torch
from torch import Tensor

from guidekit import MASK, Guidance, MaskedStep, Prediction, Run, Step, option


class Remask(Guidance):
    """Mask written tokens again with probability σ, so that the model can mend them.

    As many other masks open in the same step, so each level keeps its masked share.
    It works best with more --steps than tokens.
    """

    name = "remask"
    processes = ("masked",)
    revision = 2
    scale: float = option(0.02, "η, as the rule uses it; 0 is off", low=0, high=1)
    rule: Literal["cap", "rescale", "confidence"] = option(
        "cap", "σ is min(η, σmax); η·σmax; or σmax shared out by how unsure each token was"
    )

    def start(self, run: Run) -> None:
        run.require_masks("it masks written tokens again")
        run.predict_block()

    def edit_state(self, step: MaskedStep, state: Tensor, prediction: Prediction) -> Tensor | None:
        if step.index == 0 or step.last or not step.weight * self.scale:
            return None
        in_reach = step.reached & torch.zeros_like(step.free).scatter(1, step.places, True)
        written = in_reach & (step.x_t != MASK)
        waiting = in_reach & (step.x_t == MASK) & (state == MASK)
        remasked = draw_places(step, self.sigma(step, written, waiting))
        counts = remasked.sum(-1, keepdim=True)
        if not any(counts.flatten().tolist()):
            return None

        ranks = step.uniform("open", step.length).where(waiting, math.inf).argsort(-1).argsort(-1)
        state = step.open(waiting & (ranks < counts), state, prediction)
        return state.masked_fill(remasked, MASK)

    def observe(self, step: Step, prediction: Prediction, state: Tensor) -> None:
        """Keep the probability that each token had when it was written."""
        confidence = step.store.setdefault("confidence", torch.zeros_like(state).float())
        tokens = state.gather(1, step.places).clamp(min=0)[..., None]
        now = confidence.scatter(1, step.places, prediction.x0.gather(-1, tokens)[..., 0].exp())
        step.store["confidence"] = now.where(step.x_t == MASK, confidence)

    def sigma(self, step: Step, written: Tensor, waiting: Tensor) -> Tensor:
        """(rows, length) probabilities. σmax is the masks that stay for each written token."""
        most = waiting.sum(-1, keepdim=True).double() / written.sum(-1, keepdim=True).clamp(min=1)
        most = most.clamp(max=1)
        if self.rule == "cap":
            sigma = most.clamp(max=self.scale)
        elif self.rule == "rescale":
            sigma = most * self.scale
        else:
            sigma = most * (-step.store["confidence"]).where(written, -math.inf).softmax(-1)
        return (step.weight * sigma).clamp(min=0).minimum(most).where(written, 0)


def draw_places(step: Step, chances: Tensor) -> Tensor:
    """Choose each place with its chance, by systematic sampling in a random order.

    A row's count is then its expected one, rounded. Independent draws could choose more tokens
    than there are masks to open in their stead.
    """
    order = step.uniform("shuffle", step.length).argsort(-1)
    start = step.uniform("remask", 1).double()
    marks = torch.cat([start, chances.gather(1, order)], -1).cumsum(-1).floor()
    return (marks.diff() > 0).gather(1, order.argsort(-1))


def guidance_methods() -> list[type[Guidance]]:
    return [Remask]
