"""Call a run's order, and check what it returns."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from guidekit.diffusion.masked.drawing import Draw
from guidekit.plugin.base import Order
from guidekit.support.errors import GuidekitError, plugin_errors

if TYPE_CHECKING:
    from guidekit.sampling.step import Step


class CheckedOrder:
    """A `blind` order needs no prediction. One that `sets_the_pace` may open more than are due."""

    def __init__(self, plugin: Order) -> None:
        self.plugin = plugin
        self.methods = {name: getattr(plugin, name) for name in ("priority", "score", "count")}
        self.eager = plugin.eager
        self.blind = type(plugin).priority is not Order.priority
        self.sets_the_pace = self.eager or type(plugin).count is not Order.count

    def priority(self, step: "Step") -> Tensor:
        return self._checked(step, "priority", step.x_t.shape, step).float()

    def score(self, step: "Step", draw: Draw) -> Tensor:
        scores = self._checked(step, "score", draw.tokens.shape, step, draw).float()
        step.checks.not_nan(self.plugin.name, scores)
        return scores

    def count(self, step: "Step", scores: Tensor, due: Tensor) -> Tensor:
        return torch.maximum(self._checked(step, "count", due.shape, scores, due), due)

    def _checked(self, step: "Step", method: str, shape: torch.Size, *arguments: Any) -> Tensor:
        location = f"{self.plugin.name}, at step {step.index}"
        with plugin_errors(location):
            result = self.methods[method](*arguments)
        fits = isinstance(result, Tensor) and result.shape == shape
        if not fits or result.device != step.x_t.device:
            expected = f"a tensor of shape {tuple(shape)} on {step.x_t.device}"
            raise GuidekitError(f"{location}: {method} must give {expected}")
        return result
