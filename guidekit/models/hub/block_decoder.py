"""The decoder of a block adapter, which is told whether to write a sentence or a story.

Told to write a sentence, the network would take a context for that sentence, and end at once.
So after a context it always writes a story, and a sentence is the first of that story.
"""

from typing import Any

import torch
from torch import Tensor

from guidekit.models.codec import MASK
from guidekit.models.hub.left_to_right import Input, LeftToRightDecoder
from guidekit.models.masked.rows import Row, Rows
from guidekit.models.statistics import UNITS
from guidekit.support.devices import send
from guidekit.support.sentences import ends_a_sentence

_CERTAIN = 40.0  # nats; other tokens keep their odds, for a step that bans the end
_TOKENS_READ = 4  # enough for an abbreviation and its stop


class BlockDecoder(LeftToRightDecoder):
    _model: Any  # a block adapter

    def _condition(self, row: Row, labels: list[float]) -> tuple[float, ...]:
        own = "story" if row.context.text else self._decoding.unit
        return (*labels, *(float(unit == own) for unit in UNITS))

    def _finished(self, logits: Tensor, read_at: list[tuple[Input, int]], rows: Rows) -> Tensor:
        logits = logits + self._votes(rows)
        if self._decoding.unit != "sentence":
            return logits
        ends = send([self._sentence_is_over(*pair) for pair in read_at], logits.device).bool()
        is_end = torch.arange(logits.shape[1], device=logits.device) == min(self._model.end_tokens)
        certain = logits.amax(-1, keepdim=True) + _CERTAIN
        return torch.where(ends[:, None] & is_end, certain, logits)

    def _votes(self, rows: Rows) -> Tensor | float:
        """Those of the text alone count, and not its context's."""
        device = rows.states.device
        entries = send([entry for row in rows.wanted for entry in row.entries], device)
        owners = send([row.number for row in rows.wanted for _ in row.entries], device)
        not_before = torch.arange(rows.states.shape[1], device=device) >= rows.places[entries, None]
        before = rows.states[owners].masked_fill(not_before, MASK)
        unit = send([[unit == self._decoding.unit for unit in UNITS]], device)
        return self._model.votes_after(before, rows.conditions[owners], unit)

    def _sentence_is_over(self, one: Input, position: int) -> bool:
        context = one.rows[0].context
        written = one.line.tokens[len(self._model.frame(context).head) : position + 1]
        last = written[-_TOKENS_READ:].tolist()
        if not context.text or min(last, default=-1) < 0:
            return False
        return ends_a_sentence(self._model.tokenizer.decode(last))
