"""The same weight at every step."""

from guidekit import Schedule


class Constant(Schedule):
    """f = 1, which is also what no schedule gives."""

    name = "constant"

    def at(self, progress: float) -> float:
        return 1.0


def schedules() -> list[type[Schedule]]:
    return [Constant]
