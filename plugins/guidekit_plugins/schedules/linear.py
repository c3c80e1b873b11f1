"""Wang et al., 2404.13040."""

from guidekit import Schedule, option


class Linear(Schedule):
    """A straight line from 1 to 0."""

    name = "linear"
    rising: bool = option(False, "go from 0 to 1")

    def at(self, progress: float) -> float:
        return progress if self.rising else 1 - progress


def schedules() -> list[type[Schedule]]:
    return [Linear]
