"""Find the largest `k` whose cost is within a budget."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil

import numpy as np

from guidekit.evaluation.inputs import Inputs

_TRIAL_TEXTS = 8


def trial_inputs(inputs: Inputs) -> Inputs:
    """A few texts, spread over the inputs, on which to measure a cost."""
    if len(inputs) * inputs.per_input <= 2 * _TRIAL_TEXTS:
        return inputs
    rows = np.linspace(0, len(inputs) - 1, min(len(inputs), _TRIAL_TEXTS)).round().astype(int)
    return replace(inputs.take(rows.tolist()), per_input=ceil(_TRIAL_TEXTS / len(rows)))


def largest_within(cost: Callable[[int], float], allowed: float, choices: range) -> int:
    """The first choice, if none is within. Each `cost` is dear, and grows about evenly with k."""
    within, over = choices[0], choices[-1] + 1
    if cost(within) > allowed:
        return within
    last, before = within, 0
    while over - within > 1:
        slope = (cost(last) - (cost(before) if before else 0)) / (last - before)
        guess = last + (allowed - cost(last)) / slope if slope > 0 else 2 * within
        before, last = last, int(min(max(guess, within + 1), over - 1))
        within, over = (last, over) if cost(last) <= allowed else (within, last)
    return within
