"""A text as words and punctuation, each with its tokens."""

from dataclasses import dataclass

import regex

from guidekit.models.model import Model

_PIECE = regex.compile(r"(?P<space> ?)(?:(?P<word>\w+(?:['’-]\w+)*)|[^\w\s]+)|\s+?(?= ?\S)")


@dataclass(frozen=True)
class Piece:
    """A word, a run of punctuation, or spacing. If it comes `after_space`, `text` has that too."""

    text: str
    after_space: bool
    is_word: bool
    tokens: list[int]


def split_pieces(model: Model, text: str, has_context: bool) -> list[Piece]:
    pieces: list[Piece] = []
    for found in _PIECE.finditer(text.strip()):
        needs_a_space = not pieces and model.codec.starts_after_space(has_context)
        tokens = model.encode(found[0], after_space=needs_a_space)
        pieces.append(Piece(found[0], bool(found["space"]), bool(found["word"]), tokens))
    return pieces


def word_places(pieces: list[Piece]) -> list[int]:
    return [place for place, piece in enumerate(pieces) if piece.is_word and piece.tokens]


def token_count(pieces: list[Piece]) -> int:
    return sum(len(piece.tokens) for piece in pieces)
