"""What all models of the masked process share: logits at chosen places, each made once."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from guidekit.diffusion.masked.prediction import TokenPrediction
from guidekit.diffusion.masked.process import Masked
from guidekit.diffusion.prediction import Prediction
from guidekit.models import grouping
from guidekit.models.codec import Codec
from guidekit.models.framing import Framer
from guidekit.models.model import Context, Model, Query
from guidekit.models.statistics import UnitStatistics
from guidekit.support.devices import autocast, is_host, send
from guidekit.support.errors import GuidekitError

_MOST_TOKENS = {"cpu": 1024, "cuda": 65_536}  # in one call of the network
_MOST_GRAPHED_LOGITS = 2**25  # each graph keeps its output in memory


class MaskedNetwork(nn.Module, ABC):
    """`mask_id` is its token for a mask. One that `pads` can leave padding out of its attention."""

    mask_id: int
    pads: bool

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        attention: Tensor | None,
        condition: Tensor,
        rows: Tensor,
        places: Tensor,
        skip_layers: tuple[int, ...] = (),
    ) -> Tensor:
        """(n, vocabulary) logits for the n positions `tokens[rows, places]`.

        `attention` is shaped like `tokens` and is False at padding, or is None if there is none.
        `condition` is (rows, labels).
        """


@dataclass(frozen=True)
class _Rows:
    """A query's branches, end to end. `wanted` lists the rows that need logits."""

    state: Tensor
    conditions: Tensor
    contexts: list[Context]
    places: Tensor
    wanted: list[int]

    @classmethod
    def of(cls, query: Query) -> Self:
        branches, rows = query.conditions.shape[:2]
        return cls(
            query.state.repeat(branches, 1),
            query.conditions.flatten(0, 1),
            [context for branch in query.contexts for context in branch],
            query.places.index.repeat(branches, 1),
            [branch * rows + row for branch in range(branches) for row in query.places.rows],
        )

    def inputs(self) -> dict[int, Hashable]:
        """For each wanted row, a value that it shares only with rows of the same input.

        Rows all count as different where reading them would wait, or where each needs a gradient.
        """
        if not is_host(self.state.device) or self.conditions.requires_grad:
            return {row: row for row in self.wanted}
        states, labels = self.state.tolist(), self.conditions.tolist()
        return {row: (*states[row], *labels[row], self.contexts[row]) for row in self.wanted}


class MaskedModel(Model):
    """`banned` is a (vocabulary,) mask of the tokens that a text never holds."""

    network: MaskedNetwork
    process: Masked
    _most_graphs = 64  # an order that reads the draws wants fewer places in each step

    def __init__(
        self,
        name: str,
        network: MaskedNetwork,
        codec: Codec,
        labels: list[str],
        statistics: Mapping[str, UnitStatistics],
        banned: Tensor,
    ) -> None:
        super().__init__(name, network, codec, labels, statistics)
        self.process = Masked(banned.to(self.device))
        self.x0_size = len(banned)
        self.framer = Framer(self.frame, network.mask_id)

    @cached_property
    def fingerprint(self) -> str:
        table = self.embeddings.bfloat16()  # the same whichever precision it was loaded in
        return hashlib.sha256(table.view(torch.int16).cpu().numpy().data).hexdigest()

    def check_partner(self, partner: Model) -> None:
        same_tokens = partner.tokenizer.get_vocab() == self.tokenizer.get_vocab()
        if not same_tokens or partner.x0_size != self.x0_size:
            raise GuidekitError(
                f"{partner.name} has another vocabulary than {self.name}; train it with --init"
            )

    def predict(self, query: Query) -> list[Prediction]:
        rows = _Rows.of(query)
        copies = grouping.copies(rows.inputs())
        length = query.state.shape[1]
        widths = {row: self.frame(rows.contexts[row].text).size + length for row in copies}
        most_tokens = _MOST_TOKENS[query.state.device.type]
        with autocast(query.state.device, query.bf16):
            parts = [
                self._call(rows, {row: copies[row] for row in call}, query.skip_layers)
                for call in grouping.calls(widths, most_tokens, self.network.pads)
            ]

        if len(parts) == 1 and len(rows.wanted) == len(rows.state):
            ((_, logits),) = parts
        else:
            logits = rows.conditions.new_zeros(*rows.places.shape, self.x0_size)
            for served, found in parts:
                logits[served] = found
        return [TokenPrediction(branch) for branch in logits.chunk(len(query.conditions))]

    def _call(
        self, rows: _Rows, copies: dict[int, list[int]], skip_layers: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Run the keys of `copies`. Give the rows that they stand for, in order, and the logits."""
        device, places = rows.state.device, rows.places.shape[1]
        inputs = send(list(copies), device)
        pairs = [(row, source) for source, alike in enumerate(copies.values()) for row in alike]
        served, sources = send(sorted(pairs), device).T
        logits = self.logits(
            rows.state[inputs],
            rows.conditions[inputs],
            sources.repeat_interleave(places),
            rows.places[served].flatten(),
            [rows.contexts[row] for row in copies],
            skip_layers,
        )
        return served, logits.unflatten(0, (len(served), places))

    def logits(
        self,
        state: Tensor,
        condition: Tensor,
        rows: Tensor,
        places: Tensor,
        contexts: Sequence[Context] | None = None,
        skip_layers: tuple[int, ...] = (),
    ) -> Tensor:
        """(n, vocabulary) fp32 logits at `state[rows, places]`, for training and for sampling."""
        tokens, attention, starts = self.framer(state, contexts or [Context()] * len(state))
        places = places + starts[rows]
        inputs = (tokens, attention, condition, rows, places, skip_layers)
        # `transformers` reads a padding mask back from the device, which no graph can hold.
        replayable = attention is None and not torch.is_grad_enabled()
        if self._graphed and replayable and len(rows) * self.x0_size <= _MOST_GRAPHED_LOGITS:
            return self._graphed(torch.is_autocast_enabled(state.device.type), *inputs)[0].float()
        return self.network(*inputs).float()

    def _pass(self, bf16: bool, *inputs: Any) -> tuple[Tensor]:
        with autocast(self.device, bf16):
            return (self.network(*inputs),)
