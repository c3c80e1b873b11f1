"""What all models of the masked process share: framing, padding, and logits at chosen places."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import torch
from torch import Tensor, nn

from guidekit.diffusion.masked import MASK
from guidekit.diffusion.masked.prediction import TokenPrediction
from guidekit.diffusion.masked.process import Masked
from guidekit.diffusion.prediction import Prediction
from guidekit.models.codec import Codec
from guidekit.models.model import Context, Model, Query
from guidekit.models.statistics import UnitStatistics
from guidekit.support.devices import autocast
from guidekit.support.errors import GuidekitError

_MOST_TOKENS = {"cpu": 1024, "cuda": 65_536}  # in one call of the network


class MaskedNetwork(nn.Module, ABC):
    """`mask_id` is its token for a mask. One that `pads` can leave padding out of its attention."""

    mask_id: int
    pads: bool

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        attention: Tensor,
        condition: Tensor,
        rows: Tensor,
        places: Tensor,
        skip_layers: tuple[int, ...] = (),
    ) -> Tensor:
        """(n, vocabulary) logits for the n positions `tokens[rows, places]`.

        `attention` is shaped like `tokens`, and is False at padding. `condition` is (rows, labels).
        """


class MaskedModel(Model):
    """`banned` is a (vocabulary,) mask of the tokens that a text never holds."""

    network: MaskedNetwork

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
        self._frame = lru_cache(maxsize=4096)(codec.frame)  # each step frames the same contexts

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
        branches, (rows, places) = len(query.conditions), query.places.index.shape
        logits = query.conditions.new_zeros(branches, rows, places, self.x0_size)
        for group in self._groups(query):
            branch_index, row_index = torch.tensor(group, device=logits.device).T
            with autocast(logits.device, query.bf16):
                found = self.logits(
                    query.state[row_index],
                    query.conditions[branch_index, row_index],
                    torch.arange(len(group), device=logits.device).repeat_interleave(places),
                    query.places.index[row_index].flatten(),
                    [query.contexts[branch][row] for branch, row in group],
                    query.skip_layers,
                )
            logits[branch_index, row_index] = found.unflatten(0, (len(group), places))
        return [TokenPrediction(part) for part in logits]

    def _groups(self, query: Query) -> list[list[tuple[int, int]]]:
        """The (branch, row) pairs of each call. Without padding, a call has one length."""
        sizes = {
            (branch, row): self._frame(query.contexts[branch][row].text).size + query.state.shape[1]
            for branch in range(len(query.conditions))
            for row in query.places.rows
        }
        most_tokens = _MOST_TOKENS[query.state.device.type]
        groups: list[list[tuple[int, int]]] = []
        for pair in sorted(sizes, key=sizes.__getitem__, reverse=True):
            group = groups[-1] if groups else [pair]
            widest = sizes[group[0]]
            fits = (len(group) + 1) * widest <= most_tokens
            if groups and fits and (self.network.pads or sizes[pair] == widest):
                group.append(pair)
            else:
                groups.append([pair])
        return groups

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
        tokens, attention, starts = self._framed(state, contexts or [Context()] * len(state))
        places = places + starts[rows]
        return self.network(tokens, attention, condition, rows, places, skip_layers).float()

    def _framed(self, state: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, its attention mask, and where each text starts.

        Rows are padded on the right, so that padding moves no token's position.
        """
        length, lines, starts = state.shape[1], [], []
        for context in contexts:
            frame = self._frame(context.text)
            shown = [MASK] * len(frame.context) if context.hidden else frame.context
            head = [*frame.before, *shown, *frame.between]
            lines.append(head + [MASK] * length + [*frame.after])
            starts.append(len(head))
        width, device = max(map(len, lines)), state.device
        tokens = state.new_tensor([line + [MASK] * (width - len(line)) for line in lines])
        sizes = state.new_tensor([len(line) for line in lines])
        attention = torch.arange(width, device=device) < sizes[:, None]
        first = state.new_tensor(starts)
        tokens = tokens.scatter(1, first[:, None] + torch.arange(length, device=device), state)
        return tokens.where(tokens != MASK, self.network.mask_id), attention, first
