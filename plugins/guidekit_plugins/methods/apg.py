"""Sadat et al., 2410.02416."""

import torch
from torch import Tensor

from guidekit import Branch, Guidance, Prediction, Run, Step, option


class APG(Guidance):
    """Adaptive projected guidance: for each token, damp the part of c − u that lies along c."""

    name = "apg"
    processes = ("continuous", "masked", "uniform")
    scale: float = option(2.5, "as in cfg")
    along: float = option(0.0, "η, the share kept of the part along c; 1 is cfg")
    cap: float = option(0.0, "largest norm of a token's c − u; 0 is none", low=0)
    momentum: float = option(0.0, "share of the last c − u that is added", low=-1, high=1)

    def start(self, run: Run) -> None:
        if self.momentum:
            run.predict_everywhere()  # so that a place's last c − u is its own

    def branches(self, step: Step) -> dict[str, Branch]:
        if step.scale(self.scale) == 1:
            step.store.clear()
            return {}
        return {"c": Branch(step.condition), "u": Branch(None)}

    def combine(self, step: Step, predictions: dict[str, Prediction]) -> Prediction:
        c, excess = predictions["c"], step.scale(self.scale) - 1
        d = c.x0 - predictions["u"].x0
        if self.momentum:
            d = step.store["d"] = d + self.momentum * step.store.get("d", 0)
        if self.cap:
            d = d * (self.cap / c.inner(d, d).sqrt()).clamp(max=1)
        push = excess * damped(d, c, self.along)
        if step.process != "continuous":
            # The inner product cannot see very unlikely tokens, so the projection could raise them
            # without bound. None may rise by more than under plain guidance.
            push = torch.minimum(centred(push, c), centred(excess * d, c).clamp(min=0))
        return c.with_x0(c.x0 + push)


def centred(push: Tensor, c: Prediction) -> Tensor:
    """A change of log-probabilities, less its mean under c."""
    return push - (c.x0.exp() * push).sum(-1, keepdim=True)


def damped(d: Tensor, c: Prediction, along: float) -> Tensor:
    """d_across + along·d_along."""
    d_along = c.x0 * c.inner(d, c.x0) / c.inner(c.x0, c.x0).clamp(min=1e-12)
    return d - (1 - along) * d_along


def guidance_methods() -> list[type[Guidance]]:
    return [APG]
