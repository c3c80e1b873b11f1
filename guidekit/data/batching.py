"""Batches of one exact length, so that nothing is padded."""

from collections.abc import Callable, Iterator
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from guidekit.data.corpus import Split
from guidekit.models.statistics import UNITS
from guidekit.support.memory import from_host


class Batches:
    """An endless order of batches that depends only on the seed, so a position is one number.

    `weights` says how often each row appears in an epoch, on average. `size` gives the most rows
    in a batch of a given length. `with_units` adds a column for each unit to the labels.
    """

    def __init__(
        self,
        split: Split,
        weights: np.ndarray,
        size: Callable[[int], int],
        device: torch.device,
        with_units: bool = False,
    ) -> None:
        self.split, self.weights, self.size, self.device = split, weights, size, device
        labels = split.labels
        if with_units:
            is_unit = split.units[:, None] == np.arange(len(UNITS))
            labels = np.hstack([labels, is_unit], dtype=labels.dtype)
        # A CPU goes on reading the mapped files, and a GPU gets its copy once.
        self._tokens, self._starts, self._labels = (
            torch.from_numpy(array).to(device) for array in (split.tokens, split.starts, labels)
        )

    def epoch(self, seed: int, number: int) -> list[np.ndarray]:
        """The row numbers of each batch of one epoch."""
        rng = np.random.default_rng([seed, number])
        copies = (self.weights + rng.random(len(self.weights))).astype(int)
        rows = rng.permutation(np.repeat(np.arange(len(copies)), copies))
        rows = rows[np.argsort(self.split.lengths[rows], kind="stable")]
        lengths, starts = np.unique(self.split.lengths[rows], return_index=True)
        batches = []
        for length, alike in zip(lengths, np.split(rows, starts[1:]), strict=False):
            batches += np.array_split(alike, -(-len(alike) // self.size(int(length))))
        return [batches[i] for i in rng.permutation(len(batches))]

    def stream(self, seed: int, start: int, rank: int, processes: int) -> Iterator[np.ndarray]:
        """This process's batches, after the first `start` batches of all processes together."""
        endless = (batch for number in count() for batch in self.epoch(seed, number))
        return islice(endless, start + rank, None, processes)

    def load(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """(rows, length) tokens and (rows, labels) probabilities, on the device."""
        chosen = from_host(rows, self.device)
        length = int(self.split.lengths[rows[0]])
        places = self._starts[chosen, None] + torch.arange(length, device=self.device)
        return self._tokens[places].long(), self._labels[chosen]
