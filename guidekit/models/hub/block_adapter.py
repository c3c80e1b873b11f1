"""An adapter that makes a causal network write by block diffusion (Arriola et al., 2503.09573).

The logits stay shifted by one, so training starts from what the network knows.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from guidekit.models.codec import MASK, Frame
from guidekit.models.decoder import Decoder, Decoding
from guidekit.models.hub.adapter import AdapterModel
from guidekit.models.hub.block_decoder import BlockDecoder
from guidekit.models.hub.causal_codec import CausalCodec
from guidekit.models.statistics import UNITS
from guidekit.plugin.options import Options, option
from guidekit.support.devices import send
from guidekit.support.errors import GuidekitError

_LABEL = -2  # stands among the tokens for the label's word
_LEAST_TO_COME = 4  # tokens that votes expect of a text that is past the usual length
_LENGTH_SLACK = 1.25  # times the length that 99 in 100 training texts keep to


class BlockShape(Options):
    rank: int = option(8, "of the adapter on each linear layer", low=1, high=256)
    block: int = option(4, "tokens in a block", low=1, high=256)
    preamble: str = option("A text about {}:\n", "stands before each text, with the label at {}")
    votes: bool = option(True, "fit each token's votes for the labels, and add them to the logits")

    def validate(self) -> None:
        if self.preamble.count("{}") != 1:
            raise GuidekitError("preamble must have {} once, where the label goes")


class BlockCodec(CausalCodec):
    """A text follows the preamble and the context. A hidden context is left out."""

    keeps_context_as_typed = False
    preamble: tuple[int, ...] = ()

    def set_preamble(self, text: str) -> None:
        before, after = text.split("{}")
        self.preamble = (*self._start, *self._tokens(before.rstrip()), _LABEL, *self._tokens(after))

    def frame(self, context: str) -> Frame:
        return Frame(self.preamble, self._tokens(context))

    def hidden_frame(self, context: str) -> Frame:
        return Frame(self.preamble)


class BlockLabelInput(nn.Module):
    """Brings in the mask, the label and the unit. A condition is a label, and then its unit.

    The label is a word of the preamble. It is also added to every input, and to the last state.
    """

    def __init__(self, words: Tensor, blank: Tensor) -> None:
        super().__init__()
        self.tokens = nn.Parameter(words)
        self.blank, self.mask = nn.Parameter(blank.clone()), nn.Parameter(blank.clone())
        self.shifts = nn.Parameter(torch.zeros_like(words))
        self.output_shifts = nn.Parameter(torch.zeros_like(words))
        self.unit_shifts = nn.Parameter(words.new_zeros(len(UNITS), words.shape[1]))

    def forward(self, embeddings: Tensor, condition: Tensor, tokens: Tensor) -> Tensor:
        label, unit = condition.split([len(self.tokens), len(UNITS)], -1)
        word = label @ self.tokens + (1 - label.sum(-1, keepdim=True)) * self.blank
        inputs = torch.where((tokens == _LABEL)[..., None], word[:, None], embeddings)
        inputs = torch.where((tokens == MASK)[..., None], self.mask, inputs)
        shift = _centred(label) @ self.shifts + unit @ self.unit_shifts
        return (inputs + shift[:, None]).to(embeddings.dtype)

    def output_shift(self, condition: Tensor) -> Tensor:
        return _centred(condition[:, : len(self.tokens)]) @ self.output_shifts


def _centred(label: Tensor) -> Tensor:
    return label - label.mean(-1, keepdim=True)


class BlockAdapterModel(AdapterModel):
    shape_class = BlockShape
    causal_codec = BlockCodec
    reads_unit = True
    shape: BlockShape
    codec: BlockCodec

    def _add_label_modules(self) -> None:
        if not self.has_cache:
            raise GuidekitError(
                f"{self.name} cannot learn block diffusion: it takes no attention mask of ours"
            )
        self.attention = self.network.attention = "block-causal"
        self.reads_masks = True
        self.codec.set_preamble(self.shape.preamble)
        vars(self).pop("frame", None)
        self.max_length -= len(self.codec.preamble) + self.shape.block  # a block of end tokens

        blank = self.embeddings.mean(0, dtype=torch.float32)
        self.network.label_input = BlockLabelInput(self._label_words(), blank)
        self._add_votes()

    def votes_after(self, before: Tensor, label: Tensor, unit: Tensor) -> Tensor | float:
        """(places, vocabulary): what to add to the logits. Each argument has a row for each place.

        `before` has the text's tokens to the left of the place, and masks elsewhere. The text's
        length is not known yet, so it is taken to be its unit's median.
        """
        if self.network.label_votes is None:
            return 0.0
        medians = [self.statistics[u].length_at(0.5) if u in self.statistics else 0 for u in UNITS]
        with torch.autocast(before.device.type, enabled=False):
            usual = (unit * send(medians, before.device)).sum(1)
            lengths = usual.maximum((before != MASK).sum(1) + _LEAST_TO_COME)
            return self.network.label_votes(before, label.float(), lengths)

    def decoder(self, decoding: Decoding) -> Decoder:
        return BlockDecoder(self, self.network, decoding, self.has_cache)

    def usual_length(self, unit: str | None) -> int:
        """It ends its texts by itself, so this is only the most."""
        longest = self.statistics[str(unit)].length_at(0.99)
        return min(math.ceil(_LENGTH_SLACK * longest) + 1, self.max_length)

    def defaults(self, unit: str | None) -> dict[str, Any]:
        own = {"order": "left", "block": self.shape.block, "min_length": 1}
        return super().defaults(None) | own | self.tuned_defaults.get(str(unit), {})
