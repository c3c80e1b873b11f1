"""How many masks each step opens."""

import math
from itertools import pairwise

import numpy as np


def opening_counts(masks: int, steps: int, block: int | None) -> list[int]:
    """The count for each step. Blocks open from the left, each in an equal share of the steps.

    That share is rounded up, so there can be a few more steps than were asked for.
    """
    block = block or masks
    sizes = [min(block, masks - start) for start in range(0, masks, block)]
    steps_a_block = math.ceil(steps / len(sizes))
    return [count for size in sizes for count in _within_a_block(size, steps_a_block)]


def _within_a_block(masks: int, steps: int) -> list[int]:
    if steps >= masks:  # one at a time, evenly spaced, with the last in the last step
        opened = [masks * step // steps for step in range(steps + 1)]
        return [after - before for before, after in pairwise(opened)]
    counts = []
    for steps_left in range(steps, 0, -1):
        staying = _masked_share((steps_left - 1) / steps) / _masked_share(steps_left / steps)
        counts.append(round(masks * (1 - float(staying))))
        masks -= counts[-1]
    return counts


def _masked_share(time: float) -> np.float32:
    """1 − alpha, for alpha = 1 − time. In float32, so that half a token rounds as in dllm."""
    one = np.float32(1)
    return one - (one - np.float32(time))
