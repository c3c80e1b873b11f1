"""Propose edits: which words of a text make way for gaps, and how long those are."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from guidekit.hooks.gaps import Free
from guidekit.rewriting.words import Piece, changeable_words, token_count, word_places

_GROWTH = (-1, 0, 0, 1, 1, 2)  # tokens by which a gap may differ from what it replaces
_PULL = 2.0  # how firmly the words that speak against the target are taken first
_NEIGHBOUR = 1.5  # a word beside a gap joins it more readily, since grammar needs the room


@dataclass(frozen=True)
class Edit:
    """`tokens` and `typed` are as in a `Plan`. `kept` has an entry for each piece of the source."""

    tokens: list[int]
    typed: list[str]
    kept: np.ndarray


def propose(
    pieces: list[Piece],
    evidence: np.ndarray,
    strength: float,
    first_mark: Free,
    room: int,
    rng: np.random.Generator,
) -> Edit:
    """An edit of at most `strength` of the words, rounded up, in at most `room` tokens.

    `evidence` says how much each piece speaks for the target. `first_mark` is for a gap that begins
    the text.
    """
    words, changeable = word_places(pieces), changeable_words(pieces)
    most = min(math.ceil(strength * len(words)), len(changeable))
    count = int(rng.integers(1, most + 1))
    kept = np.ones(len(pieces), bool)
    kept[_drawn_words(changeable, evidence, count, rng)] = False
    for before, after in pairwise(words):
        if not kept[before] and not kept[after] and not _ends_a_sentence(pieces[before:after]):
            kept[before:after] = False  # a comma inside a gap would stand between unknown words
    return _laid_out(pieces, kept, first_mark, room - token_count(pieces), rng)


def _drawn_words(
    words: list[int], evidence: np.ndarray, count: int, rng: np.random.Generator
) -> list[int]:
    priority = -_PULL * evidence[words] + rng.gumbel(size=len(words))
    drawn = []
    for _ in range(count):
        best = int(priority.argmax())
        drawn.append(words[best])
        priority[max(best - 1, 0) : best + 2] += _NEIGHBOUR
        priority[best] = -math.inf
    return drawn


def _ends_a_sentence(pieces: list[Piece]) -> bool:
    return any(mark in piece.text for piece in pieces for mark in ".!?\n")


def _laid_out(
    pieces: list[Piece], kept: np.ndarray, first_mark: Free, spare: int, rng: np.random.Generator
) -> Edit:
    tokens: list[int] = []
    typed: list[str] = []
    for is_kept, places in groupby(range(len(pieces)), key=kept.__getitem__):
        span = [pieces[place] for place in places]
        if is_kept:
            tokens += [token for piece in span for token in piece.tokens]
            if token_count(span):
                typed.append("".join(piece.text for piece in span))
            continue
        size = max(1, token_count(span) + min(int(rng.choice(_GROWTH)), spare))
        spare -= size - token_count(span)
        mark = Free.AFTER_SPACE if span[0].after_space else Free.NO_SPACE
        tokens += [mark if tokens else first_mark] + [Free.ANY] * (size - 1)
    return Edit([int(token) for token in tokens], typed, kept)
