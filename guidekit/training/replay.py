"""A batch's forward and backward pass as a CUDA graph. The optimiser stays outside."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from guidekit.diffusion.continuous.objectives import denoising_loss_given, draw_first_pass
from guidekit.diffusion.masked.objective import draw_masks, unmasking_loss_given
from guidekit.diffusion.randomness import Randomness
from guidekit.models.continuous.denoiser import Denoiser
from guidekit.models.masked.denoiser import MaskedDenoiser
from guidekit.support.errors import GuidekitError
from guidekit.support.graphs import Graphed
from guidekit.training.denoiser import DenoiserTask
from guidekit.training.task import Task

# Each network's loss in two parts: what the host draws, and the rest, whose shapes are fixed.
_LOSSES: dict[type, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    Denoiser: (draw_first_pass, denoising_loss_given),
    MaskedDenoiser: (draw_masks, unmasking_loss_given),
}
_MOST_GRAPHS = 512  # 128 lengths, two counts of rows for each, and with a first pass or without


class ReplayedBatches:
    """`backward(tokens, loss)` adds the gradients of `loss()` to those that the weights hold."""

    def __init__(
        self,
        task: Task,
        device: torch.device,
        backward: Callable[[Tensor, Callable[[], Tensor]], Tensor],
    ) -> None:
        if not isinstance(task, DenoiserTask) or type(task.network) not in _LOSSES:
            raise GuidekitError("cuda_graphs is for guidekit's own denoisers; set it to false")
        self._task, self._backward = task, backward
        self._draw, self._loss = _LOSSES[type(task.network)]
        self._random = Randomness(device, 0)  # a graph is tied to the generator that it recorded
        self._graphed = Graphed(self._run, device, _MOST_GRAPHS, [self._random.generator])

    def __call__(self, tokens: Tensor, labels: Tensor, random: Randomness) -> Tensor:
        self._random.generator.manual_seed(random.generator.initial_seed())
        (losses,) = self._graphed(tokens, labels, self._draw(tokens, random, self._task.config))
        return losses

    def _run(self, tokens: Tensor, labels: Tensor, drawn: Any) -> tuple[Tensor]:
        network, config = self._task.network, self._task.config
        loss = partial(self._loss, network, tokens, labels, self._random, config, drawn)
        return (self._backward(tokens, loss),)
