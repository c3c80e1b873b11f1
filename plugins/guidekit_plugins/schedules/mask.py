"""The late-step mask of Hobe-Gelting, 2022. It stands behind --mask-last."""

import math
import re
from fractions import Fraction

from guidekit import GuidekitError, Run, Schedule, Step, option


class Mask(Schedule):
    """f = 0 in the last steps."""

    name = "mask"
    last: str = option("10%", "a number of steps, or a share of them that is rounded up")

    def validate(self) -> None:
        if not re.fullmatch(r"\d{1,9}|\d{1,3}(\.\d{1,9})?%", self.last):
            raise GuidekitError(f"expected steps as in 20, or a share as in 10%, not {self.last!r}")

    def start(self, run: Run) -> None:
        self._check(len(run.levels) - 1)
        if "%" not in self.last:
            run.check_steps(self._check)

    def _check(self, steps: int) -> None:
        if self._masked(steps) >= steps:
            raise GuidekitError(
                f"masking the last {self.last} of {steps} steps leaves no guidance; "
                "lower --mask-last, or raise --steps"
            )

    def weight(self, step: Step) -> float:
        guided_steps = max(1, step.steps - self._masked(step.steps))
        return float(step.progress < guided_steps / step.steps)

    def _masked(self, steps: int) -> int:
        number = Fraction(self.last.removesuffix("%"))
        return math.ceil(number * steps / 100 if "%" in self.last else number)


def schedules() -> list[type[Schedule]]:
    return [Mask]
