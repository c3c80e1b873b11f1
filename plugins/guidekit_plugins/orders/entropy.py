"""As in Dream's sampler."""

from torch import Tensor

from guidekit import Draw, Order, Step


class Entropy(Order):
    """The places whose prediction has the least entropy."""

    name = "entropy"

    def score(self, step: Step, draw: Draw) -> Tensor:
        log_p = draw.log_probabilities
        return (log_p.exp() * log_p).sum(-1)


def orders() -> list[type[Order]]:
    return [Entropy]
