"""From a pattern to an expression. Python's own parser reads it, so it means what `re` says."""

import re
import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from guidekit import GuidekitError
from guidekit_plugins.methods._constraints.expressions import (
    ANY_TEXT,
    EMPTY,
    Characters,
    Expression,
    Filtered,
    Repeat,
    chain,
    either,
    literal,
    one_of,
    optional,
)

MOST_CHARACTERS = 10_000
MOST_SETS = 200  # different ones, such as \d or [a-f], since each is tried on all of Unicode
_STARTS = (_parser.AT_BEGINNING, _parser.AT_BEGINNING_STRING)
_ENDS = (_parser.AT_END, _parser.AT_END_STRING)
_LOOKS = (_parser.ASSERT, _parser.ASSERT_NOT)
_REFUSED = {
    _parser.GROUPREF: "a backreference, which is not regular",
    _parser.GROUPREF_EXISTS: "a conditional group",
    _parser.ATOMIC_GROUP: "an atomic group",
    _parser.POSSESSIVE_REPEAT: "a possessive quantifier",
    _parser.AT: r"\b, \B, or an anchor that is multiline or not at an end of the pattern",
    **dict.fromkeys(_LOOKS, "a lookbehind, or a lookahead inside a repeat or an inner group"),
}
Item = tuple[Any, Any]  # an operation of the parser, and its argument


def fullmatch(pattern: str) -> Expression:
    """The texts that `re.fullmatch` takes."""
    return _read(pattern, around=EMPTY)


def search(pattern: str) -> Expression:
    """The texts in which `re.search` finds it."""
    return _read(pattern, around=ANY_TEXT)


@lru_cache(maxsize=64)
def _read(pattern: str, around: Expression) -> Expression:
    if len(pattern) > MOST_CHARACTERS:
        raise GuidekitError(f"the pattern is over the limit of {MOST_CHARACTERS:,} characters")
    try:
        parsed = _parser.parse(pattern)
        return _Reader().sequence(parsed.data, parsed.state.flags, around, around)
    except (re.error, OverflowError) as error:
        raise GuidekitError(f"the pattern is no regular expression: {error}") from None
    except RecursionError:
        raise GuidekitError("the pattern is nested too deeply") from None


class _Reader:
    """`before` and `after` are what may stand between a part and the text's two ends.

    They are None for a part that is not at that end of the pattern.
    """

    def __init__(self) -> None:
        self.sets: dict[str, Characters] = {}

    def sequence(
        self, items: Sequence[Item], flags: int, before: Expression | None, after: Expression | None
    ) -> Expression:
        parts: list[Expression] = []
        for place, (operation, argument) in enumerate(items):
            is_anchor = operation is _parser.AT and not flags & re.MULTILINE
            is_last = place == len(items) - 1
            if is_anchor and argument in _STARTS and before:
                before = EMPTY
            elif is_anchor and argument in _ENDS and after and is_last:
                takes_line_break = argument is _parser.AT_END and after is not EMPTY
                after = optional(literal("\n")) if takes_line_break else EMPTY
            elif operation in _LOOKS and argument[0] > 0 and after:
                rest = self.sequence(items[place + 1 :], flags, None, after)
                ahead = self.sequence(argument[1].data, flags, None, ANY_TEXT)
                filtered = Filtered(rest, ahead, keep=operation is _parser.ASSERT)
                return chain(*parts, before or EMPTY, filtered)
            else:
                own_after, after = (after, None) if is_last else (None, after)
                parts.append(self.item((operation, argument), flags, before, own_after))
                before = None
        return chain(before or EMPTY, *parts, after or EMPTY)

    def item(
        self, item: Item, flags: int, before: Expression | None, after: Expression | None
    ) -> Expression:
        operation, argument = item
        if operation in _REFUSED:
            raise GuidekitError(f"the pattern cannot be enforced: it has {_REFUSED[operation]}")
        if operation is _parser.SUBPATTERN:
            _, added, removed, inner = argument
            flags = _compiler._combine_flags(flags, added, removed)
            return self.sequence(inner.data, flags, before, after)
        if operation is _parser.BRANCH:
            return either(*(self.sequence(x.data, flags, before, after) for x in argument[1]))

        core: Expression
        if operation in (_parser.MAX_REPEAT, _parser.MIN_REPEAT):
            least, most, inner = argument
            part = self.sequence(inner.data, flags, None, None)
            core = Repeat(part, least, None if most is _parser.MAXREPEAT else most)
        elif operation is _parser.FAILURE:
            core = either()
        else:
            core = self.character(item, flags)
        return chain(before or EMPTY, core, after or EMPTY)

    def character(self, item: Item, flags: int) -> Characters:
        if item[0] is _parser.LITERAL and not flags & re.IGNORECASE:
            return one_of(chr(item[1]))
        name = repr((item, flags))
        if name not in self.sets:
            if len(self.sets) == MOST_SETS:
                raise GuidekitError(f"the pattern is over the limit of {MOST_SETS} character sets")
            self.sets[name] = _matched_by(item, flags)
        return self.sets[name]


def _matched_by(item: Item, flags: int) -> Characters:
    """Let `re` say which characters it takes: find their runs in a text of all characters."""
    state = _parser.State()
    repeat = (_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, _parser.SubPattern(state, [item])))
    runs = _compiler.compile(_parser.SubPattern(state, [repeat]), flags).finditer(_unicode())
    return Characters(tuple(range(*run.span()) for run in runs))


@cache
def _unicode() -> str:
    code_points = np.arange(sys.maxunicode + 1, dtype="<u4")
    return code_points.tobytes().decode("utf-32-le", "surrogatepass")
