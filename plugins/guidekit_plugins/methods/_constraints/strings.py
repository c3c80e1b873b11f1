"""JSON strings as expressions: their formats, and how their characters are escaped."""

import json
import sys
from functools import cache

from guidekit_plugins.methods._constraints.expressions import (
    Chain,
    Characters,
    Either,
    Expression,
    Filtered,
    Repeat,
    chain,
    either,
    literal,
)

_YEAR = "([1-9][0-9]{3})"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([1-9][0-9]{_BY_FOUR}|([2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"
_LABEL = "[a-z0-9]+(-[a-z0-9]+)*"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_PATH = "[A-Za-z0-9._~/=&+-]*"
_URI = rf"[a-z]+://{_LABEL}(\.{_LABEL})*(:[0-9]{{1,4}})?(/{_PATH})?(\?{_PATH})?"
# Each has the usual texts of its format, and no text that is not of it.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@({_LABEL}\.)+[a-z][a-z]+",
    "hostname": rf"(?=.{{1,63}}\Z)({_LABEL}\.)*[a-z]+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}",
    "uri": _URI,
    "uri-reference": f"{_URI}|/[A-Za-z0-9]{_PATH}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_ESCAPED = '"\\\b\f\n\r\t'
_AS_THEY_ARE = (range(0x20, ord('"')), range(0x23, ord("\\")), range(0x5D, sys.maxunicode + 1))


def quoted(contents: Expression) -> Expression:
    r"""The JSON strings with these contents. Each has one spelling, which uses no \u."""

    @cache
    def escaped(node: Expression) -> Expression:
        match node:
            case Characters(ranges):
                return _escaped_character(ranges)
            case Chain(parts) | Either(parts):
                return type(node)(tuple(map(escaped, parts)))
            case Repeat(part, least, most):
                return Repeat(escaped(part), least, most)
            case Filtered(part, test, keep):
                return Filtered(escaped(part), escaped(test), keep)

    return chain(literal('"'), escaped(contents), literal('"'))


def _escaped_character(ranges: tuple[range, ...]) -> Expression:
    shared = (
        range(max(a.start, b.start), min(a.stop, b.stop)) for a in ranges for b in _AS_THEY_ARE
    )
    escapes = [json.dumps(x)[1:-1] for x in _ESCAPED if any(ord(x) in each for each in ranges)]
    return either(Characters(tuple(filter(None, shared))), *map(literal, escapes))
