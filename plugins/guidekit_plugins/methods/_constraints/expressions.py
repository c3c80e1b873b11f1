"""Regular expressions as trees. Each stands for a set of texts.

A part may stand in a tree many times, so nodes are compared by identity, and never walked to hash.
"""

import sys
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Characters:
    """One character, from any of these ranges of code points."""

    ranges: tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Chain:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, eq=False)
class Either:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    part: "Expression"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True, eq=False)
class Filtered:
    """The texts of `part` that `test` matches too, or with `keep` false, that it does not."""

    part: "Expression"
    test: "Expression"
    keep: bool = True


Expression = Characters | Chain | Either | Repeat | Filtered


def chain(*parts: Expression) -> Chain:
    return Chain(parts)


def either(*parts: Expression) -> Either:
    return Either(parts)


def optional(part: Expression) -> Repeat:
    return Repeat(part, 0, 1)


def without(part: Expression, unwanted: Expression) -> Filtered:
    return Filtered(part, unwanted, keep=False)


def one_of(characters: str) -> Characters:
    return Characters(tuple(range(ord(each), ord(each) + 1) for each in characters))


def literal(text: str) -> Chain:
    return chain(*map(one_of, text))


EMPTY = chain()  # the empty text
ANY_CHARACTER = Characters((range(sys.maxunicode + 1),))
ANY_TEXT = Repeat(ANY_CHARACTER)
