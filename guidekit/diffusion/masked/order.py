"""The base class of orders, and the checked calls of one."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from guidekit.diffusion.discrete.drawing import Draw
from guidekit.diffusion.masked.step import MaskedStep
from guidekit.plugin.base import Plugin
from guidekit.support.errors import GuidekitError, NonFiniteError, plugin_errors


class Order(Plugin):
    """Chooses which masks open next. It defines `priority` or `score`; the highest open first."""

    abstract = True
    _kind = "order"
    processes: ClassVar[tuple[str, ...]] = ("masked",)
    eager: ClassVar[bool] = False  # it opens a mask in every step, also ahead of the schedule
    takes_steps: ClassVar[bool] = True  # if not, no setting makes it open more than it wants to

    def priority(self, step: MaskedStep) -> Tensor:
        """(rows, length) scores that need no prediction, so that only the winners get one."""
        raise NotImplementedError("an order defines priority(step) or score(step, draw)")

    def score(self, step: MaskedStep, draw: Draw) -> Tensor:
        """(rows, places) scores for the tokens that were drawn."""
        raise NotImplementedError("an order defines priority(step) or score(step, draw)")

    def count(self, scores: Tensor, due: Tensor) -> Tensor:
        """How many masks each row opens after `score`. It is never fewer than are `due`."""
        return due


def has_priority(order: Order) -> bool:
    """Whether it chooses before any prediction is made."""
    return type(order).priority is not Order.priority


def sets_the_pace(order: Order) -> bool:
    """Whether it may open more masks than are due."""
    return order.eager or type(order).count is not Order.count


def candidates(order: Order, step: MaskedStep) -> Tensor:
    """The (rows, length) masks that may open in this step, and so need a prediction."""
    if not has_priority(order):
        return step.eligible
    priority = _call(order, step, "priority", step.x_t.shape, step)
    return _best(priority.float(), step.eligible, step.due)


def opened(order: Order, step: MaskedStep, draw: Draw) -> Tensor:
    """The (rows, places) candidates whose drawn tokens stay."""
    if has_priority(order):
        return step.changing
    scores = _call(order, step, "score", draw.tokens.shape, step, draw).float()
    fault = NonFiniteError(f"{order.name}, at step {step.index}: it gave NaN")
    step.loop.require(~scores.isnan().any(), fault)

    scores = scores.where(step.changing, -math.inf)
    counts = _call(order, step, "count", step.due.shape, scores, step.due)
    return _best(scores, step.changing, torch.maximum(counts, step.due))


def _call(order: Order, step: MaskedStep, method: str, shape: torch.Size, *inputs: Any) -> Tensor:
    location = f"{order.name}, at step {step.index}"
    with plugin_errors(location):
        result = getattr(order, method)(*inputs)
    fits = isinstance(result, Tensor) and result.shape == shape
    if not fits or result.device != step.x_t.device:
        expected = f"a tensor of shape {tuple(shape)} on {step.x_t.device}"
        raise GuidekitError(f"{location}: {method} must give {expected}")
    return result


def _best(scores: Tensor, eligible: Tensor, counts: Tensor) -> Tensor:
    """A mask of each row's `counts` eligible places with the highest scores. Ties go left."""
    lowest = torch.finfo(scores.dtype).min
    scores = scores.clamp(min=lowest).where(eligible, -math.inf)
    ranks = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return eligible & (ranks < counts[:, None])
