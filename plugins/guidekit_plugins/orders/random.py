"""The masked process's own reverse (Sahoo et al., 2406.07524)."""

from torch import Tensor

from guidekit import Order, Step


class Random(Order):
    """Any mask, with equal chance. At one token a step, it samples the model exactly."""

    name = "random"

    def priority(self, step: Step) -> Tensor:
        return step.uniform("order", step.length)


def orders() -> list[type[Order]]:
    return [Random]
