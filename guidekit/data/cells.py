"""What one cell holds: a text, a number, or labels in one of the ways that programs write them."""

import ast
import json
import math
import re
import unicodedata
from typing import Any

from guidekit.support.errors import GuidekitError, brief

MOST_CHARACTERS = 100_000

_MISSING = re.compile(r"|na|#?n/a|nan|null|<na>|\\n|#(value!|ref!|div/0!|name\?|num!|null!)")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})\.0+")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_LIST_START = re.compile(r"""\[|\(['"\d].*,|\{['"][^:]*$""")
_QUOTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NAMED_WEIGHT = re.compile(
    r"\s*([^=,;|]*\w)\s*=\s*([-+]?[\d.]+(?:,\d+)?(?:e-?\d+)?%?)\s*(?:[,;|/]|$)"
)


def checked_text(cell: Any, where: str) -> str:
    """A cell's text as it was typed. An absent one is empty."""
    if is_null(cell):
        return ""
    if not isinstance(cell, str):
        raise GuidekitError(f"{where}: the text must be a string, not {brief(cell)}")
    if len(cell) > MOST_CHARACTERS:
        raise GuidekitError(
            f"{where}: the text is over the limit of {MOST_CHARACTERS:,} characters"
        )
    if _SURROGATE.search(cell):
        raise GuidekitError(f"{where}: the text is not valid Unicode")
    return cell


def clean_text(cell: Any, where: str) -> str:
    """A cell's text on one line, with single spaces and composed accents."""
    return unicodedata.normalize("NFC", " ".join(checked_text(cell, where).split()))


def is_null(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_empty(cell: Any) -> bool:
    return is_null(cell) or not str(cell).strip()


def is_missing(cell: Any) -> bool:
    """Whether a cell is empty, or holds what pandas, R or a spreadsheet writes for no value."""
    if isinstance(cell, str):
        return bool(_MISSING.fullmatch(cell.strip().lower()))
    return is_null(cell)


def is_boolean(cell: Any) -> bool:
    return isinstance(cell, bool) or (isinstance(cell, str) and cell.strip().lower() in _BOOLEANS)


def is_numbers(value: Any) -> bool:
    """Whether a value is a list of numbers."""
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(item, int | float) for item in value)


def as_number(cell: Any) -> float | None:
    """The number in a cell, which may be a boolean, a percentage, or have a decimal comma."""
    scale = 1
    if isinstance(cell, str):
        cell = cell.strip().lower().replace(",", ".")
        if cell in _BOOLEANS:
            return _BOOLEANS[cell]
        if cell.endswith("%"):
            cell, scale = cell[:-1], 100
    try:
        number = float(cell) / scale
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def class_name(cell: Any, where: str) -> str:
    """A class as text. pandas writes the class 1 as 1.0 when its column has a gap."""
    name = str(cell).strip()
    if isinstance(cell, str) and name.isalpha() and name.isascii():
        return name  # the usual case, millions of times in a file of targets
    if whole := _WHOLE_NUMBER.fullmatch(name):
        return whole[1]
    if not isinstance(cell, str | int):
        raise GuidekitError(f"{where}: expected a class name or weights by name, not {brief(cell)}")
    if _SURROGATE.search(name):
        raise GuidekitError(f"{where}: the label is not valid Unicode")
    return unicodedata.normalize("NFC", name)


def unpacked(cell: Any, where: str) -> Any:
    """The list or the mapping that a text spells. Any other cell stays as it is."""
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, tuple) else cell
    text = cell.strip()
    if len(text) > MOST_CHARACTERS:
        raise GuidekitError(
            f"{where}: the label is over the limit of {MOST_CHARACTERS:,} characters"
        )
    if not text.startswith(("[", "{", "(")):
        return (_named_weights(text, where) if "=" in text else None) or cell
    text = _NUMPY_SCALAR.sub(r"\1", text)
    if _LIST_START.match(text) and text.endswith(("]", ")", "}")):
        return _items(text[1:-1], where)
    return _literal(text, where) if text.startswith("{") else cell


def _named_weights(text: str, where: str) -> dict[str, str] | None:
    """The weights in `joy=0.3,sadness=0.7`."""
    weights, place = {}, 0
    while pair := _NAMED_WEIGHT.match(text, place):
        if pair[1] in weights:
            raise GuidekitError(f"{where}: a label is given twice in {brief(text)}")
        weights[pair[1]] = pair[2]
        place = pair.end()
    return weights if place == len(text) else None


def _items(inside: str, where: str) -> list[Any]:
    """The items between a list's brackets. NumPy prints them with no commas."""
    if inside.lstrip().startswith(("[", "{")):
        raise GuidekitError(f"{where}: expected a flat list of labels, not {brief(inside)}")
    quoted = _QUOTED_ITEM.findall(inside)
    if quoted and not _QUOTED_ITEM.sub("", inside).replace(",", "").strip():
        return [_literal(item, where) for item in quoted]
    words = inside.replace(",", " ").split()
    numbers = [as_number(word) for word in words]
    if None not in numbers:
        return numbers
    return [item.strip() for item in inside.split(",") if item.strip()]


def _literal(text: str, where: str) -> Any:
    """A value as JSON or Python writes it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise GuidekitError(f"{where}: the labels {brief(text)} are not valid JSON")
