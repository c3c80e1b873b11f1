"""An open question of Hobe-Gelting, Classifier free language diffusion, 2022."""

from bisect import bisect_right
from itertools import pairwise

from guidekit import GuidekitError, Schedule, option


class Stepped(Schedule):
    """Plateaus that fall toward the end."""

    name = "stepped"
    levels: tuple[float, ...] = option((1.0, 0.75, 0.5, 0.25), "f on each plateau")
    breaks: tuple[float, ...] = option((), "where plateaus end; evenly if none", low=0, high=1)

    def validate(self) -> None:
        if not self.levels:
            raise GuidekitError("levels needs a number, as in levels=1/0.5/0")
        if self.breaks and len(self.breaks) != len(self.levels) - 1:
            raise GuidekitError(f"{len(self.levels)} levels need {len(self.levels) - 1} breaks")
        if any(a >= b for a, b in pairwise(self.breaks)):
            raise GuidekitError("the breaks must rise")

    def at(self, progress: float) -> float:
        count = len(self.levels)
        breaks = self.breaks or [i / count for i in range(1, count)]
        return self.levels[bisect_right(breaks, progress)]


def schedules() -> list[type[Schedule]]:
    return [Stepped]
