"""The schedule of a text's masks: how many each step opens, and in which block."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np


@dataclass(frozen=True)
class Pace:
    """Both count the free places of the text, from the left."""

    opened: list[int]  # at the start of each step, and after the last
    edges: list[int]  # at which each block begins, and the last one ends

    def block_at(self, index: int) -> range:
        """The free places of the block that is in hand in this step."""
        block = min(bisect_right(self.edges, self.opened[index]), len(self.edges) - 1)
        return range(self.edges[block - 1], self.edges[block])

    def first_step_for(self, place: int) -> int:
        """The step that begins the block of this free place."""
        return bisect_left(self.opened, self.edges[bisect_right(self.edges, place) - 1])


@lru_cache(maxsize=1024)
def pace(masks: int, steps: int | None, block: int | None, first_block: int = 0) -> Pace:
    """Blocks open from the left, each in an equal share of the steps, or else a token a step.

    That share is rounded up, so there can be a few more steps than were asked for.
    """
    block = block or masks
    edges = [0, *range(first_block or block, masks, block), masks]
    if steps is None:
        return Pace(list(range(masks + 1)), edges)
    sizes = [end - start for start, end in pairwise(edges)]
    steps_a_block = math.ceil(steps / len(sizes))
    counts = [count for size in sizes for count in _within_a_block(size, steps_a_block)]
    return Pace(list(accumulate(counts, initial=0)), edges)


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
