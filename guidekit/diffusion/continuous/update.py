"""The rule that moves a state to the next noise level."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from guidekit.models.level import Level
from guidekit.models.prediction import Prediction


@dataclass(frozen=True)
class Move:
    """The next state is `mean + deviation·noise`.

    `variance` is that of an ancestral step, whatever eta is: the natural size of a gradient step.
    """

    mean: Tensor
    deviation: float
    variance: float
    state: Tensor | None = None  # the next state before any edit, which the process adds


UpdateRule = Callable[[Tensor, Prediction, Level, Level, float], Move]


def ddim(x_t: Tensor, prediction: Prediction, now: Level, after: Level, eta: float) -> Move:
    """Song et al., 2010.02502. It is ancestral sampling at eta 1, and adds no noise at 0."""
    direction = (x_t - now.alpha * prediction.noise_x0) / now.sigma
    fresh = 1 - (now.ratio / after.ratio) ** 2
    mean = after.alpha * prediction.x0 + after.sigma * (1 - eta**2 * fresh) ** 0.5 * direction
    return Move(mean, eta * after.sigma * fresh**0.5, after.sigma**2 * fresh)
