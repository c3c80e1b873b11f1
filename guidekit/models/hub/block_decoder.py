"""The decoder of a block adapter, which is told whether to write a sentence or a story.

Told to write a sentence, the network would take a context for that sentence, and end at once.
So after a context it always writes a story, and a sentence is the first of that story.
"""

import torch
from torch import Tensor

from guidekit.models.hub.left_to_right import Input, LeftToRightDecoder
from guidekit.models.masked.rows import Row
from guidekit.models.statistics import UNITS
from guidekit.support.devices import send
from guidekit.support.sentences import ends_a_sentence

_CERTAIN = 40.0  # nats; other tokens keep their odds, for a step that bans the end
_TOKENS_READ = 4  # enough for an abbreviation and its stop


class BlockDecoder(LeftToRightDecoder):
    def _condition(self, row: Row, labels: list[float]) -> tuple[float, ...]:
        own = "story" if row.context.text else self._decoding.unit
        return (*labels, *(float(unit == own) for unit in UNITS))

    def _finished(self, logits: Tensor, read_at: list[tuple[Input, int]]) -> Tensor:
        if self._decoding.unit != "sentence":
            return logits
        ends = send([self._sentence_is_over(*pair) for pair in read_at], logits.device).bool()
        is_end = torch.arange(logits.shape[1], device=logits.device) == min(self._model.end_tokens)
        certain = logits.amax(-1, keepdim=True) + _CERTAIN
        return torch.where(ends[:, None] & is_end, certain, logits)

    def _sentence_is_over(self, one: Input, position: int) -> bool:
        context = one.rows[0].context
        written = one.line.tokens[len(self._model.frame(context).head) : position + 1]
        last = written[-_TOKENS_READ:].tolist()
        if not context.text or min(last, default=-1) < 0:
            return False
        return ends_a_sentence(self._model.tokenizer.decode(last))
