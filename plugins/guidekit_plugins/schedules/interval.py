"""Kynkäänniemi et al., 2404.07724."""

from guidekit import GuidekitError, Schedule, option


class Interval(Schedule):
    """1 inside a window of progress, and 0 outside it."""

    name = "interval"
    start: float = option(0.1, "the window's first progress", low=0, high=1)
    end: float = option(0.6, "the first progress after it", low=0, high=1)

    def validate(self) -> None:
        if self.start >= self.end:
            raise GuidekitError("start must be below end")

    def at(self, progress: float) -> float:
        return float(self.start <= progress < self.end)


def schedules() -> list[type[Schedule]]:
    return [Interval]
