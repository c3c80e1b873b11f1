"""Infilling, as in Li et al., 2205.14217. It stands behind --prompt and --template."""

import re

import numpy as np
import torch
from torch import Tensor

from guidekit import Guidance, GuidekitError, Prediction, Run, Step, option

# A free position is marked by what it may hold: any whole characters, or the start of a word.
_ANY, _AFTER_SPACE, _NO_SPACE = -1, -2, -3
_PATTERNS = (r" ?\S+", r" [^\W_]\S*", r"[^\W_]\S*")
_GAP = re.compile(r"( ?)_{3,}(\d*)")
_MOST_CHARACTERS = 10_000


class Infill(Guidance):
    """Hold given words in place, and generate the rest."""

    name = "infill"
    example = "template=Tom ___ the ___."
    prompt: str | None = option(None, "the text's beginning")
    template: str | None = option(None, "a text with gaps: ___, or ___3 for three tokens")

    def validate(self) -> None:
        given = [text for text in (self.prompt, self.template) if text is not None]
        if len(given) != 1 or not given[0].strip():
            raise GuidekitError("one of the options prompt and template is needed, with some text")
        if len(given[0]) > _MOST_CHARACTERS:
            raise GuidekitError(f"the text is over the limit of {_MOST_CHARACTERS:,} characters")
        if re.search("[\ud800-\udfff]", given[0]):
            raise GuidekitError("the text is not valid UTF-8")
        if self.template is not None and not _GAP.search(self.template):
            raise GuidekitError("the template has no gap; mark one with ___")

    def start(self, run: Run) -> None:
        self.run, model = run, run.model
        self.tokens, self.open_gaps = self._parsed(run)
        limit = run.settings.length or model.max_length
        if len(self.tokens) > limit:
            raise GuidekitError(
                f"the text needs {len(self.tokens)} tokens, and the limit is {limit}"
            )
        if not self.open_gaps and run.settings.length not in (None, len(self.tokens)):
            raise GuidekitError(f"the template fixes the length at {len(self.tokens)} tokens")
        pieces = model.tokenizer.decode_batch([[token] for token in range(len(model.embeddings))])
        whole = [piece if piece.isprintable() and "\ufffd" not in piece else "" for piece in pieces]
        allowed = [[bool(re.fullmatch(rule, piece)) for piece in whole] for rule in _PATTERNS]
        self.allowed = torch.tensor(allowed, device=model.device)
        run.give_tokens(self._layout)

    def _parsed(self, run: Run) -> tuple[list[int], list[int]]:
        """The shortest layout, and the places after which it may grow."""
        first, *rest = (
            _GAP.split(self.template.strip())
            if self.template
            else [str(self.prompt).strip(), " ", "", ""]
        )
        tokens, open_gaps = run.model.encode(first) if first else [], []
        for space, digits, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if digits and not 0 < int(digits[:9]) <= run.model.max_length:
                raise GuidekitError(f"a gap has from 1 to {run.model.max_length} tokens")
            tokens += [_AFTER_SPACE if space or not tokens else _NO_SPACE]
            tokens += [_ANY] * (int(digits or 1) - 1)
            open_gaps += [] if digits else [len(tokens)]
            tokens += run.model.encode(after, after_space=False)
        return tokens, open_gaps

    def _layout(self, rng: np.random.Generator) -> list[int]:
        tokens = list(self.tokens)
        if self.open_gaps:
            # A prompt leaves room for a clause, or for a sentence if it has ended one.
            room = 0 if self.prompt is None else 6 if self.prompt.strip()[-1] in ".!?" else 2
            spare = self.run.draw_length(rng, len(tokens) + room) - len(tokens)
            for place in sorted(rng.choice(self.open_gaps, spare), reverse=True):
                tokens.insert(place, _ANY)
        return tokens

    def edit_prediction(self, step: Step, prediction: Prediction) -> Prediction:
        assert step.known is not None
        table, x0, known = step.model.embeddings, prediction.x0, step.known
        if step.last:
            allowed = self.allowed[(-known - 1).clamp(min=0)]
            x0 = table[torch.cdist(x0, table).where(allowed, torch.inf).argmin(-1)]
        return prediction.with_x0(x0.where(known[..., None] < 0, table[known.clamp(min=0)]))

    def edit_state(self, step: Step, state: Tensor) -> Tensor:
        assert step.known is not None
        level, given = step.next_level, step.model.embeddings[step.known.clamp(min=0)]
        held = level.alpha * given + level.sigma * step.normal("infill", *state.shape[1:])
        return state.where(step.known[..., None] < 0, held)


def guidance_methods() -> list[type[Guidance]]:
    return [Infill]
