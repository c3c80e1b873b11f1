"""The rows of several queries as one table, for networks that predict tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from guidekit.models.codec import MASK, Context
from guidekit.models.decoder import Query
from guidekit.models.prediction import Prediction, TokenPrediction
from guidekit.support.devices import send


class Row(NamedTuple):
    """A row that needs a pass. `entries` are its part of the table's places, and of the logits."""

    number: int
    length: int
    context: Context
    block_edge: int
    entries: range


class Rows:
    """`states` and `conditions` have every row, end to end. `wanted` are those that need a pass."""

    def __init__(self, queries: Sequence[Query], labels: int) -> None:
        self._queries = queries
        longest = max(query.state.shape[1] for query in queries)
        self.states = torch.cat([_padded(query.state, longest) for query in queries])
        self.conditions = torch.cat([query.condition(labels) for query in queries])
        self.places = torch.cat([query.places.flatten() for query in queries])
        self.edits = [query.edits_of(row) for query in queries for row in range(len(query.state))]

        self.wanted: list[Row] = []
        number = entry = 0
        for query in queries:
            length, places = query.state.shape[1], query.places.shape[1]
            for context, count in zip(query.contexts, query.counts, strict=True):
                if count:
                    entries = range(entry, entry + count)
                    self.wanted.append(Row(number, length, context, query.block_edge, entries))
                number, entry = number + 1, entry + places

    def predictions(
        self, parts: Sequence[tuple[list[int], Tensor]], vocabulary: int
    ) -> list[Prediction]:
        """One for each query, from the calls' rising entries and their logits."""
        if len(parts) == 1 and len(parts[0][0]) == len(self.places):
            logits = parts[0][1]
        else:
            logits = self.conditions.new_zeros(len(self.places), vocabulary)
            for entries, found in parts:
                logits[send(entries, logits.device)] = found
        shapes = [query.places.shape for query in self._queries]
        by_query = logits.split([shape.numel() for shape in shapes])
        return [
            TokenPrediction(own.view(*shape, vocabulary))
            for own, shape in zip(by_query, shapes, strict=True)
        ]


def served(copies: Sequence[Sequence[Row]]) -> tuple[list[int], list[int]]:
    """The rising entries of a call that runs one of each set of copies, and the set of each."""
    rows = sorted((row, source) for source, alike in enumerate(copies) for row in alike)
    entries = [entry for row, _ in rows for entry in row.entries]
    return entries, [source for row, source in rows for _ in row.entries]


def _padded(state: Tensor, length: int) -> Tensor:
    return pad(state, (0, length - state.shape[1]), value=MASK)
