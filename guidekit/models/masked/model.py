"""What all models of the masked process share: logits at chosen places."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from guidekit.models.codec import Codec, Context
from guidekit.models.decoder import Decoder, Decoding
from guidekit.models.layers.transformer import blocks_of
from guidekit.models.masked.bidirectional import BidirectionalDecoder
from guidekit.models.masked.inputs import InputBuilder
from guidekit.models.model import Model
from guidekit.models.statistics import UnitStatistics
from guidekit.support.errors import GuidekitError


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

    def replayable_blocks(self) -> list[nn.Module]:
        """Those that a CUDA graph can hold."""
        return [*blocks_of(self)]


class MaskedModel(Model):
    network: MaskedNetwork
    process = "masked"
    reads_masks = True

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
        self.banned, self.pads = banned.to(self.device), network.pads
        self.x0_size = len(banned)
        self.inputs = InputBuilder(self.frame, network.mask_id)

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

    def decoder(self, decoding: Decoding) -> Decoder:
        return BidirectionalDecoder(self, self.logits, decoding)

    def logits(
        self,
        state: Tensor,
        condition: Tensor,
        rows: Tensor,
        places: Tensor,
        contexts: Sequence[Context] | None = None,
        skip_layers: tuple[int, ...] = (),
        lengths: Sequence[int] | None = None,
    ) -> Tensor:
        """(n, vocabulary) fp32 logits at `state[rows, places]`, for training and for sampling.

        With `lengths`, a row of the state may end in padding.
        """
        contexts = contexts or [Context()] * len(state)
        lengths = lengths or [state.shape[1]] * len(state)
        tokens, attention, starts = self.inputs(state, contexts, lengths)
        places = places + starts[rows]
        return self.network(tokens, attention, condition, rows, places, skip_layers).float()

    def _replayable_blocks(self) -> list[nn.Module]:
        return self.network.replayable_blocks()
