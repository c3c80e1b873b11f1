"""Choose each method's setting on some inputs, so that the others give an honest figure."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from guidekit.evaluation.grid import Row
from guidekit.evaluation.inputs import Inputs
from guidekit.evaluation.runner import Runner
from guidekit.hooks.noise import key
from guidekit.support.errors import GuidekitError, brief, listing

_DIRECTIONS = {"min": "lower", "max": "higher"}
_LOWER_ROLES = ("loss", "fluency")


@dataclass(frozen=True)
class Goal:
    """The measure to choose by, and whether `lower` or `higher` is better."""

    measure: str
    better: str

    @classmethod
    def read(cls, by: str, about: Mapping[str, Mapping[str, Any]]) -> Self:
        """`by` is `NAME`, `min:NAME` or `max:NAME`. `about` has the measures that will be taken."""
        direction, _, name = by.partition(":")
        if direction not in _DIRECTIONS:
            direction, name = "", by
        if name not in about:
            raise GuidekitError(f"--by: no measure {brief(name)}; measures: {listing(about)}")
        role = about[name]["role"]
        known = about[name]["better"] or (role and ("lower" if role in _LOWER_ROLES else "higher"))
        if not (better := _DIRECTIONS.get(direction, known)):
            raise GuidekitError(f"--by: say which way is better, as min:{name} or max:{name}")
        return cls(name, better)

    def loss(self, value: float) -> float:
        """What cannot be measured comes last."""
        return math.inf if math.isnan(value) else value if self.better == "lower" else -value


def split(inputs: Inputs, share: float, seed: int) -> tuple[Inputs, Inputs]:
    """The inputs to tune on, and those to report on. Rows with equal words stay together."""
    given = [values for name, values in inputs.lists.items() if name != "targets"]
    alike: dict[str, list[int]] = defaultdict(list)
    for row in range(len(inputs)):
        alike[repr([values[row] for values in given] or row)].append(row)

    sets = list(alike.values())
    count = round(share * len(sets))
    if not 0 < count < len(sets):
        purpose = "report" if count else "tune"
        raise GuidekitError(
            f"--tune {share:g} of {len(sets):,} different inputs leaves none to {purpose} on"
        )
    order = np.random.default_rng(seed).permutation(len(sets))
    tuning, reported = (
        sorted(r for n in part for r in sets[n]) for part in np.split(order, [count])
    )
    return inputs.take(tuning), inputs.take(reported)


def tuning_seed(seed: int) -> int:
    """Noise follows a text's index, so under one seed both sets of inputs would share theirs."""
    return key(seed, "tuning") % 2**63


def rivals(rows: Sequence[Row]) -> list[list[Row]]:
    """The rows of each method at each budget, of which one is to be chosen."""
    by_method: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        by_method[row.method.name, row.budget].append(row)
    return list(by_method.values())


def choose(runner: Runner, goal: Goal) -> tuple[list[Row], list[dict[str, Any]]]:
    """The best row of each method, and a record of every row that was tried."""
    chosen, tried = [], []
    for rows in rivals(runner.rows):
        if len(rows) == 1:
            chosen += rows
            continue
        records = [_tried(runner, row, goal) for row in rows]
        best = min(range(len(rows)), key=lambda place: records[place].pop("loss"))
        chosen.append(rows[best])
        tried += [record | {"chosen": place == best} for place, record in enumerate(records)]
    return chosen, tried


def _tried(runner: Runner, row: Row, goal: Goal) -> dict[str, Any]:
    cell = runner.cell(row, hold_to_budget=False)
    value = cell.measures[goal.measure].value if goal.measure in cell.measures else math.nan
    return {
        "name": cell.name,
        "method": cell.method,
        "scale": cell.scale,
        "setting": cell.setting,
        "value": None if math.isnan(value) else value,
        "flops": cell.cost["flops"],
        "samples": cell.file,
        "loss": goal.loss(value),
    }
