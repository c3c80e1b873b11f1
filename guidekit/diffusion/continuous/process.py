"""The continuous process: the state is (rows, length, dimensions) noised embeddings."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from guidekit.diffusion.continuous.noise import noised
from guidekit.diffusion.continuous.objectives import denoising_loss
from guidekit.diffusion.continuous.update import Move, ddim
from guidekit.diffusion.level import Level
from guidekit.diffusion.prediction import Prediction
from guidekit.diffusion.process import Places, Process
from guidekit.diffusion.randomness import Randomness
from guidekit.support.errors import GuidekitError

if TYPE_CHECKING:
    from guidekit.sampling.settings import Settings
    from guidekit.sampling.step import Step
    from guidekit.training.config import TrainConfig

_LEAST_TEMPERATURE = 0.01  # the network's prior is divided by it


class Continuous(Process):
    """`ratio` maps progress to alpha/sigma, and `embeddings()` is the (vocabulary, size) table."""

    name = "continuous"
    arguments = ("eta", "update")

    def __init__(self, ratio: Callable[[Tensor], Tensor], embeddings: Callable[[], Tensor]) -> None:
        self.ratio = ratio
        self.embeddings = embeddings

    def levels(self, settings: "Settings", free: int) -> list[Level]:
        assert settings.steps is not None and settings.temperature is not None
        if settings.temperature < _LEAST_TEMPERATURE:
            raise GuidekitError(
                f"temperature must be at least {_LEAST_TEMPERATURE} on a continuous model; "
                "greedy sampling is for masked ones"
            )
        progress = torch.arange(settings.steps + 1, dtype=torch.float64) / settings.steps
        return [Level.at(ratio) for ratio in self.ratio(progress).tolist()]

    def first_state(self, step: "Step") -> Tensor:
        return step.normal("start", step.length, step.model.x0_size)

    def places(self, step: "Step") -> Places:
        index = torch.arange(step.length, device=step.x_t.device).expand(len(step.x_t), -1)
        return Places(index, step.free, list(range(len(index))))

    def hold_prediction(self, step: "Step", prediction: Prediction) -> Prediction:
        if step.known is None:
            return prediction
        table, x0 = step.model.embeddings, prediction.x0
        allowed = step.run.allowed_tokens(step.known) if step.last else None
        if allowed is not None:
            distances = torch.cdist(x0, table).where(allowed, math.inf)
            x0 = table[distances.argmin(-1)]
        given = table[step.known.clamp(min=0)]
        return prediction.with_x0(x0.where(step.free[..., None], given))

    def move(self, step: "Step", prediction: Prediction) -> tuple[Tensor, Move]:
        update, eta = step.run.update or ddim, step.run.settings.eta
        assert eta is not None
        move = update(step.x_t, prediction, step.level, step.next_level, eta)
        return move.mean + move.deviation * step.normal("move", *step.x_t.shape[1:]), move

    def hold_state(self, step: "Step", state: Tensor, move: Move) -> Tensor:
        """Given tokens stay at their embeddings, noised afresh (Li et al., 2205.14217)."""
        if step.known is None:
            return state
        level, given = step.next_level, step.model.embeddings[step.known.clamp(min=0)]
        held = level.alpha * given + level.sigma * step.normal("infill", *state.shape[1:])
        return state.where(step.free[..., None], held)

    def read_tokens(self, step: "Step", prediction: Prediction, state: Tensor) -> Tensor:
        return step.model.nearest(prediction.x0)

    def corrupt(self, tokens: Tensor, progress: Tensor, random: Randomness) -> Tensor:
        x0 = self.embeddings()[tokens]
        return noised(x0, self.ratio(progress), random.normal(*x0.shape))

    def loss(
        self, model: Any, tokens: Tensor, labels: Tensor, random: Randomness, config: "TrainConfig"
    ) -> Tensor:
        return denoising_loss(model.network, tokens, labels, random, config)
