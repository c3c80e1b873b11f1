"""A text as words and punctuation, each with its tokens."""

from dataclasses import dataclass

import regex

from guidekit.models.model import Model

_PIECE = regex.compile(r"(?P<space>\s*)(?:(?P<word>\w+(?:['’-]\w+)*)|[^\w\s]+)")


@dataclass(frozen=True)
class Piece:
    """A word or a run of punctuation. `text` begins with `space`, which stood before it."""

    text: str
    space: str
    is_word: bool
    tokens: list[int]


def split_pieces(model: Model, text: str, has_context: bool) -> list[Piece]:
    pieces: list[Piece] = []
    for found in _PIECE.finditer(text.strip()):
        after_space = not pieces and model.codec.starts_after_space(has_context)
        tokens = model.encode(found[0], after_space=after_space)
        pieces.append(Piece(found[0], found["space"], bool(found["word"]), tokens))
    return pieces


def word_places(pieces: list[Piece]) -> list[int]:
    return [place for place, piece in enumerate(pieces) if piece.is_word and piece.tokens]


def token_count(pieces: list[Piece]) -> int:
    return sum(len(piece.tokens) for piece in pieces)
