"""How corrupted a text is."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Level:
    """Continuous: x_t = alpha·x0 + sigma·noise.

    Masked: `alpha` is the share of the free tokens that is visible, and `sigma` the rest.
    """

    alpha: float
    sigma: float

    @classmethod
    def at(cls, ratio: float) -> Self:
        """The continuous level with this alpha/sigma, and alpha² + sigma² = 1."""
        sigma = (1 + ratio**2) ** -0.5
        return cls(ratio * sigma, sigma)

    @property
    def ratio(self) -> float:
        return self.alpha / self.sigma
