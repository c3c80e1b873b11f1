"""The keywords of JSON Schema that are enforced. Any other is refused by its name."""

import json
import math
from collections.abc import Callable
from typing import Any

from guidekit import GuidekitError

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
Schema = dict[str, Any] | bool


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _list_of(is_right: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_right, value))


def _table_of(is_right: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_right, value.values()))


_are_names = _list_of(_is_text)
# For each, a test of the values that can be enforced. First those that are about one type.
BY_TYPE: dict[str, dict[str, Callable[[Any], bool]]] = {
    "object": {
        "properties": _table_of(_is_schema),
        "required": _are_names,
        "additionalProperties": _is_schema,
    },
    "array": {
        "items": _is_schema,
        "prefixItems": _list_of(_is_schema),
        "minItems": _is_count,
        "maxItems": _is_count,
        "uniqueItems": lambda value: value is False,
    },
    "string": {
        "minLength": _is_count,
        "maxLength": _is_count,
        "pattern": _is_text,
        "format": _is_text,
    },
    "number": dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number
    ),
}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_ENFORCED: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in TYPES or _list_of(TYPES.__contains__)(value),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "$ref": lambda value: _is_text(value) and (value == "#" or value.startswith("#/")),
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), _list_of(_is_schema)),
    **dict.fromkeys(DEPENDENCIES, _table_of(lambda x: _is_schema(x) or _are_names(x))),
    **{keyword: test for tests in BY_TYPE.values() for keyword, test in tests.items()},
}
# These ask nothing of a value.
_NOTES = {"title", "description", "default", "examples", "example", "$comment", "deprecated"}
_NOTES |= {"readOnly", "writeOnly", "discriminator", "$defs", "definitions"}
_AT_THE_ROOT = {"$schema", "$id", "id"}  # further in they would change what the others mean


def check_keywords(schema: dict[str, Any], root: Schema) -> None:
    for keyword, value in schema.items():
        is_note = keyword in _NOTES or keyword.startswith("x-")
        if is_note or (keyword in _AT_THE_ROOT and schema is root):
            continue
        if keyword not in _ENFORCED:
            raise GuidekitError(f"the keyword {keyword!r} cannot be enforced")
        if not _ENFORCED[keyword](value):
            raise GuidekitError(f"{keyword} cannot be enforced as {json.dumps(value)[:60]}")

    draft = str(root.get("$schema", "2020-12")) if isinstance(root, dict) else ""
    if "prefixItems" in schema and "2020-12" not in draft:
        raise GuidekitError("prefixItems needs the draft 2020-12, and $schema names another")
