"""Find avoided words in decoded texts, so that neither case nor tokenisation hides one."""

import math
from collections.abc import Sequence
from contextlib import suppress
from unicodedata import normalize

import regex
import torch
from torch import Tensor

from guidekit import MASK, GuidekitError, Model

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"  # of a script that puts spaces between words
_FLAGS = regex.VERSION1 | regex.IGNORECASE


class AvoidedWords:
    """A word counts where no letter or digit joins it: `cat` is in "Cat's", and not in "cats"."""

    def __init__(self, words: Sequence[str], model: Model) -> None:
        self.words, self.model = words, model
        self.ends = torch.tensor(sorted(model.end_tokens), dtype=torch.long, device=model.device)
        mask = regex.escape(model.decode(torch.tensor([[MASK]]))[0])
        # Beside a mask a word is only possible, since the mask may become the rest of a longer one.
        self.possible = regex.compile("|".join(map(_pattern, words)), _FLAGS)
        self.certain = regex.compile(rf"(?<!{mask})(?:{self.possible.pattern})(?! {mask})", _FLAGS)

    def found_in(self, texts: Sequence[str]) -> str | None:
        """The first avoided word of these texts, as it is spelt there."""
        matches = (self.possible.search(normalize("NFKC", text)) for text in texts)
        return next((match[0] for match in matches if match), None)

    def spellings(self) -> list[list[int]]:
        """The usual tokens of each word after a space, in each usual case."""
        spans = set()
        for word in self.words:
            for spelt in (word, word.lower(), word.capitalize(), word.upper()):
                with suppress(GuidekitError):  # the model has no tokens for it
                    spans.add(tuple(self.model.encode(spelt)))
        usable = (span for span in sorted(spans) if span)
        return [
            [*span] for span in usable if self.found_in(self.model.decode(torch.tensor([span])))
        ]

    def blamed(self, state: Tensor, new: Tensor) -> Tensor:
        """Those of the (rows, length) `new` tokens without which a row has fewer avoided words."""
        blamed = torch.zeros_like(new)
        for row in self._possible_counts(state).nonzero()[:, 0].tolist():
            places = new[row].nonzero()[:, 0]
            trials = state[row].repeat(1 + len(places), 1)  # as it is, then without each
            trials[1:].scatter_(1, places[:, None], MASK)
            counts = self._possible_counts(trials)
            if not (counts < counts[0]).any():
                # Remasking has cut a longer word back to this one. No new token may close it.
                counts = self._counts(self.certain, trials)
            blamed[row, places] = counts[1:] < counts[0]
        return blamed

    def rounded(self, x0: Tensor, given: Tensor, allowed: Tensor | None) -> Tensor:
        """Continuous x0, with each token of an avoided word moved to the nearest other one."""
        table, free = self.model.embeddings, given == MASK
        distances = torch.cdist(x0, table)
        if allowed is not None:
            distances = distances.where(allowed, math.inf)
        while True:
            nearest, tokens = distances.min(-1)
            blamed = self.blamed(tokens.where(free, given), free & nearest.isfinite())
            if not blamed.any():
                return x0
            distances[blamed, tokens[blamed]] = math.inf
            x0 = table[distances.argmin(-1)].where(blamed[..., None], x0)

    def _possible_counts(self, state: Tensor) -> Tensor:
        """Those after an end token count too, since remasking may take that away."""
        return self._counts(self.possible, state.masked_fill(torch.isin(state, self.ends), MASK))

    def _counts(self, pattern: regex.Pattern, state: Tensor) -> Tensor:
        texts = (normalize("NFKC", text) for text in self.model.decode(state))
        return state.new_tensor([len(pattern.findall(text, overlapped=True)) for text in texts])


def _pattern(word: str) -> str:
    """Any white space may part a phrase's words. Some tokenizers put it around other signs too."""
    parts = regex.findall(rf"{_LETTER}+|\S", normalize("NFKC", word), _FLAGS)
    pattern, after_letters = "", False
    for part in parts:
        is_letters = bool(regex.match(_LETTER, part, _FLAGS))
        if pattern:
            pattern += r"\s+" if is_letters and after_letters else r"\s*"
        elif is_letters:
            pattern += rf"(?<!{_LETTER})"
        pattern += "['\u2019]" if part in "'\u2019" else regex.escape(part)
        after_letters = is_letters
    return pattern + rf"(?!{_LETTER})" * after_letters
