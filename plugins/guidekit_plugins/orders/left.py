"""The order of an autoregressive model."""

import torch
from torch import Tensor

from guidekit import Order, Step


class Left(Order):
    """From left to right."""

    name = "left"

    def priority(self, step: Step) -> Tensor:
        return -torch.arange(step.length, device=step.x_t.device).expand_as(step.x_t)


def orders() -> list[type[Order]]:
    return [Left]
