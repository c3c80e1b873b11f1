"""An open question of Hobe-Gelting, Classifier free language diffusion, 2022."""

import math

from guidekit import Schedule, option


class Asymptotic(Schedule):
    """f = exp(−k·progress)."""

    name = "asymptotic"
    k: float = option(2.0, "how fast it falls", low=0)

    def at(self, progress: float) -> float:
        return math.exp(-self.k * progress)


def schedules() -> list[type[Schedule]]:
    return [Asymptotic]
