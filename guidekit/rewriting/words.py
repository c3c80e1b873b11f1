"""A text as words and punctuation, each with its tokens."""

from dataclasses import dataclass

import regex

from guidekit.models.model import Model

_PIECE = regex.compile(r"(?P<space> ?)(?:(?P<word>\w+(?:['’-]\w+)*)|[^\w\s]+)|\s+?(?= ?\S)")
_WORD, _CAPITAL = regex.compile(r"\w+"), regex.compile(r"\p{Lu}")
_SENTENCE_START = r"(?:^|[.!?]\W*\s)\W*"
_NAME = regex.compile(rf"(?<!{_SENTENCE_START})\b\w*\p{{Lu}}\w*")
_NO_CAPITAL = regex.compile(rf"{_SENTENCE_START}\p{{Ll}}|\bi\b")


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


def changeable_words(pieces: list[Piece]) -> list[int]:
    """The words with no capital, so that names stay. If there is none, all words."""
    words = word_places(pieces)
    return [place for place in words if not _CAPITAL.search(pieces[place].text)] or words


def wrong_capitals(text: str, source: str) -> int:
    """How many more faults the text has than its source: a new name, or a missing capital."""
    known = {*_WORD.findall(source), "I"}
    new_names = sum(name not in known for name in _NAME.findall(text))
    return new_names + max(0, len(_NO_CAPITAL.findall(text)) - len(_NO_CAPITAL.findall(source)))


def token_count(pieces: list[Piece]) -> int:
    return sum(len(piece.tokens) for piece in pieces)
