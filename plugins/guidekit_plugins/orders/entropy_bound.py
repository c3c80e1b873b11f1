"""The EB-Sampler of Ben-Hamu et al., 2505.24857."""

from torch import Tensor

from guidekit import Order, option
from guidekit_plugins.orders.entropy import Entropy


class EntropyBound(Entropy):
    """As many places of the least entropy H as keep ΣH − max H within a bound. It saves passes."""

    name = "entropy-bound"
    eager = True
    takes_steps = False
    bound: float = option(0.1, "in nats; higher opens more places at once", low=0)

    def count(self, scores: Tensor, due: Tensor) -> Tensor:
        rising = (-scores).sort().values  # ∞ at the places that cannot open
        return (rising.isfinite() & (rising.cumsum(-1) - rising <= self.bound)).sum(-1)


def orders() -> list[type[Order]]:
    return [EntropyBound]
