"""Sadat et al., 2410.02416."""

from torch import Tensor
from torch.nn.functional import normalize

from guidekit import Branch, Guidance, Prediction, Step, option


class APG(Guidance):
    """Adaptive projected guidance: for each token, damp the part of c − u that lies along c."""

    name = "apg"
    scale: float = option(2.5, "as in cfg")
    along: float = option(0.0, "η, the share kept of the part along c; 1 is cfg")
    cap: float = option(0.0, "largest norm of a token's c − u; 0 is none", low=0)
    momentum: float = option(0.0, "share of the last c − u that is added", low=-1, high=1)

    def branches(self, step: Step) -> dict[str, Branch]:
        if step.scale(self.scale) == 1:
            step.store.clear()
            return {}
        return {"c": Branch(step.condition), "u": Branch(None)}

    def combine(self, step: Step, predictions: dict[str, Prediction]) -> Prediction:
        c = predictions["c"].x0
        d = step.store["d"] = c - predictions["u"].x0 + self.momentum * step.store.get("d", 0)
        if self.cap:
            d = d * (self.cap / d.norm(dim=-1, keepdim=True)).clamp(max=1)
        return predictions["c"].with_x0(c + (step.scale(self.scale) - 1) * damped(d, c, self.along))


def damped(d: Tensor, c: Tensor, along: float) -> Tensor:
    """d_across + along·d_along."""
    direction = normalize(c, dim=-1)
    return d - (1 - along) * (d * direction).sum(-1, keepdim=True) * direction


def guidance_methods() -> list[type[Guidance]]:
    return [APG]
