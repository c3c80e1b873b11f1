"""Wang et al., 2404.13040."""

import math

from guidekit import Schedule, option


class Cosine(Schedule):
    """Half a cosine wave from 1 to 0."""

    name = "cosine"
    rising: bool = option(False, "go from 0 to 1")

    def at(self, progress: float) -> float:
        falling = (1 + math.cos(math.pi * progress)) / 2
        return 1 - falling if self.rising else falling


def schedules() -> list[type[Schedule]]:
    return [Cosine]
