"""Systematic sampling of the masks, for several tokens a step."""

from torch import Tensor

from guidekit import MaskedStep, Order


class Spread(Order):
    """Any mask with equal chance, but those of one step lie far apart.

    Tokens that open together are drawn without seeing each other, so neighbours often clash.
    """

    name = "spread"

    def priority(self, step: MaskedStep) -> Tensor:
        due = step.due[:, None]
        ranks = step.eligible.cumsum(-1)
        count = ranks[:, -1:].clamp(min=1)
        start = (step.uniform("order", 1) * count).long()
        # This is below `due` at every (count / due)th mask, and there alone.
        return -((ranks * due + start) % count)


def orders() -> list[type[Order]]:
    return [Spread]
