"""What Dream's sampler calls topk_margin."""

from torch import Tensor

from guidekit import Draw, Order, Step


class Margin(Order):
    """The places where the likeliest token leads the second by most."""

    name = "margin"

    def score(self, step: Step, draw: Draw) -> Tensor:
        first, second = draw.log_probabilities.topk(2).values.exp().unbind(-1)
        return first - second


def orders() -> list[type[Order]]:
    return [Margin]
