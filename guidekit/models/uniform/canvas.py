"""A canvas is the block of places that a network denoises at once."""

from dataclasses import dataclass

from guidekit.models.level import Level
from guidekit.plugin.options import Options, option


class Canvas(Options):
    """How a checkpoint wants one denoised."""

    length: int = option(..., "its tokens", low=1)
    steps: int = option(..., "the most that it takes", low=1)
    entropy_bound: float = option(..., "nats; higher accepts more tokens in a step", low=0)
    first_temperature: float = option(..., "that of its first step", low=1e-6)
    last_temperature: float = option(..., "the one toward which the steps fall", low=0)
    stable_steps: int = option(..., "it is done when its draft has stood this long", low=0)
    done_entropy: float = option(..., "and its mean entropy is below this", low=0)


@dataclass(frozen=True)
class CanvasLevel(Level):
    """The level of a step that follows another on its canvas, and so has self-conditioning.

    The network reads that step's prediction at that step's temperature.
    """

    previous_temperature: float
