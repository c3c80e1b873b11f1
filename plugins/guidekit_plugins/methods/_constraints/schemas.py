"""From a JSON schema to an expression of texts that are all valid.

A value is always held to a list of schemas at once, which is what `allOf` and `$ref` ask for.
"""

import json
import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from guidekit import GuidekitError
from guidekit_plugins.methods._constraints import numbers, patterns
from guidekit_plugins.methods._constraints.expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    Expression,
    Filtered,
    Repeat,
    chain,
    either,
    literal,
    optional,
)
from guidekit_plugins.methods._constraints.schema_keywords import (
    BY_TYPE,
    DEPENDENCIES,
    TYPES,
    Schema,
    check_keywords,
)
from guidekit_plugins.methods._constraints.strings import FORMATS, quoted

MOST_VISITS = 5000  # of schemas, with every alternative and reference spelt out
# The automaton has states for each character and item that it counts, so higher bounds are lowered.
LONGEST_STRING, LONGEST_ARRAY = 256, 32
_SCALARS = ("string", "number", "boolean", "null")
_TYPE_OF = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
_TYPE_OF |= {bool: "boolean", type(None): "null"}
_SPACE = optional(literal(" "))
_COMMA, _COLON = (chain(_SPACE, literal(sign), _SPACE) for sign in ",:")
Rules = list[dict[str, Any]]  # schemas that all hold, with their alternatives chosen


def json_texts(schema: Schema) -> Expression:
    if not isinstance(schema, dict | bool):
        raise GuidekitError("a schema is a JSON object")
    return _Translator(schema).value([schema])


class _Translator:
    def __init__(self, root: Schema) -> None:
        self.root, self.visits = root, 0
        self.checked_references: set[str] = set()

    def value(self, schemas: list[Schema]) -> Expression:
        return either(*map(self.plain_value, self.alternatives(schemas)))

    # References and alternatives.

    def alternatives(self, schemas: list[Schema]) -> list[Rules]:
        """Each way to meet all of the schemas."""
        ways: list[Rules] = [[]]
        for schema in schemas:
            ways = self.joined(ways, self.ways_to_meet(schema))
        return ways

    def ways_to_meet(self, schema: Schema) -> list[Rules]:
        self.count(1)
        if isinstance(schema, bool):
            return [[]] if schema else []
        check_keywords(schema, self.root)
        also = [self.referred_to(schema["$ref"])] if "$ref" in schema else []
        ways = self.joined([[schema]], self.alternatives(also + schema.get("allOf", [])))
        for branches in _choices(schema):
            ways = self.joined(ways, [way for x in branches for way in self.ways_to_meet(x)])

        for first, second in combinations(schema.get("oneOf", []), 2):
            if not self.exclude_each_other([first], [second], around=schema):
                raise GuidekitError(
                    "oneOf cannot be enforced unless its branches differ in type, "
                    "or in the const or enum of a required property; use anyOf"
                )
        return ways

    def joined(self, ways: list[Rules], others: list[Rules]) -> list[Rules]:
        self.count(max(len(ways) * len(others) - 1, 0))
        return [way + other for way in ways for other in others]

    def count(self, visits: int) -> None:
        self.visits += visits
        if self.visits > MOST_VISITS:
            raise GuidekitError(f"the schema is over the limit of {MOST_VISITS:,} parts")

    def referred_to(self, reference: str, within: tuple[str, ...] = ()) -> Schema:
        if reference in within:
            raise GuidekitError(f"$ref cannot be enforced where it is recursive: {reference!r}")
        found: Any = self.root
        try:
            for name in unquote(reference).split("/")[1:]:
                name = name.replace("~1", "/").replace("~0", "~")
                found = found[int(name) if isinstance(found, list) else name]
        except (LookupError, TypeError, ValueError):
            found = None
        if not isinstance(found, dict | bool):
            raise GuidekitError(f"$ref names no schema of this file: {reference!r}")
        if reference not in self.checked_references:
            for inner in _references(found):
                self.referred_to(inner, (*within, reference))
            self.checked_references.add(reference)
        return found

    def exclude_each_other(
        self, first: list[Schema], second: list[Schema], around: dict[str, Any]
    ) -> bool:
        """Whether it is plain that no value meets both, beside the keywords `around` them."""
        for rules in self.alternatives(first + second):
            rules = [around, *rules]
            types = _allowed_types(rules)
            if not types or _listed_values(rules) == []:
                continue
            fields = (_schemas_of(name, rules) for name in _required(rules))
            if types != {"object"} or not any(map(self.lists_nothing, fields)):
                return False
        return True

    def lists_nothing(self, schemas: list[Schema]) -> bool:
        return all(_listed_values(rules) == [] for rules in self.alternatives(schemas))

    # Values.

    def plain_value(self, rules: Rules) -> Expression:
        allowed, values = _allowed_types(rules), _listed_values(rules)
        if values is not None:
            return either(*(self.listed(value, rules) for value in values))
        if not _given(rules, "type"):  # write the types that it speaks of, or else no containers
            allowed = {name for name in BY_TYPE if _speaks_of(name, rules)} or {*_SCALARS}
        return either(*(self.of_type(name, rules) for name in TYPES if name in allowed))

    def listed(self, value: Any, rules: Rules) -> Expression:
        name = "number" if type(value) is int else _TYPE_OF[type(value)]
        text = _spelt(value)
        return Filtered(text, self.of_type(name, rules)) if _speaks_of(name, rules) else text

    def of_type(self, name: str, rules: Rules) -> Expression:
        match name:
            case "object":
                return self.object(rules)
            case "array":
                return self.array(rules)
            case "string":
                return _string(rules)
            case "number" | "integer":
                return _number(rules, whole=name == "integer")
        return patterns.fullmatch("true|false" if name == "boolean" else "null")

    def object(self, rules: Rules) -> Expression:
        """Its properties stand in the schema's order. Only one that names none has others."""
        required = _required(rules)
        names = [name for properties in _given(rules, "properties") for name in properties]
        if not (names or required or _given(rules, "properties")):
            values = self.value(_given(rules, "additionalProperties"))
            member = chain(quoted(ANY_TEXT), _COLON, values)
            return _between("{}", optional(chain(member, Repeat(chain(_COMMA, member)))))

        # From the last back: the members from here on, and the same after an earlier member.
        members: Expression = EMPTY
        later: Expression = EMPTY
        for name in reversed(dict.fromkeys(names + required)):
            member = chain(_spelt(name), _COLON, self.value(_schemas_of(name, rules)), later)
            with_comma = chain(_COMMA, member)
            members = member if name in required else either(member, members)
            later = with_comma if name in required else either(with_comma, later)
        return _between("{}", members)

    def array(self, rules: Rules) -> Expression:
        least, most = _counts(rules, "minItems", "maxItems", LONGEST_ARRAY)
        if most is not None and least > most:
            return either()
        if most == 0:
            return _between("[]", EMPTY)
        named = max([1, *map(len, _given(rules, "prefixItems"))])  # the first has no comma
        named = min(named, most or named)

        further = chain(_COMMA, self.value(_schemas_at(named, rules)))
        items: Expression = Repeat(further, max(least - named, 0), most and most - named)
        for place in reversed(range(named)):
            items = chain(_COMMA if place else EMPTY, self.value(_schemas_at(place, rules)), items)
            items = items if place < least else optional(items)
        return _between("[]", items)


def _string(rules: Rules) -> Expression:
    least, most = _counts(rules, "minLength", "maxLength", LONGEST_STRING)
    if most is not None and least > most:
        return either()
    contents: Expression = Repeat(ANY_CHARACTER, least, most)
    for pattern in _given(rules, "pattern"):
        contents = Filtered(contents, patterns.search(pattern))
    for name in _given(rules, "format"):
        if name not in FORMATS:
            known = ", ".join(FORMATS)
            raise GuidekitError(f"the format {name!r} cannot be enforced; formats: {known}")
        contents = Filtered(contents, patterns.fullmatch(FORMATS[name]))
    return quoted(contents)


def _number(rules: Rules, *, whole: bool) -> Expression:
    lows = _given(rules, "minimum")
    lows += [numbers.just_above(bound) for bound in _given(rules, "exclusiveMinimum")]
    highs = _given(rules, "maximum")
    highs += [-numbers.just_above(-bound) for bound in _given(rules, "exclusiveMaximum")]
    return numbers.between(max(lows, default=-math.inf), min(highs, default=math.inf), whole=whole)


def _spelt(value: Any) -> Expression:
    parts: list[Expression]
    if isinstance(value, dict):
        parts = [chain(_spelt(name), _COLON, _spelt(item)) for name, item in value.items()]
    elif isinstance(value, list):
        parts = [_spelt(item) for item in value]
    else:
        return literal(json.dumps(value, ensure_ascii=False))
    separated = [each for part in parts for each in (_COMMA, part)][1:]
    return _between("{}" if isinstance(value, dict) else "[]", chain(*separated))


def _between(brackets: str, inside: Expression) -> Expression:
    return chain(literal(brackets[0]), _SPACE, inside, _SPACE, literal(brackets[1]))


# What rules ask, taken together.


def _given(rules: Rules, keyword: str) -> list[Any]:
    return [rule[keyword] for rule in rules if keyword in rule]


def _speaks_of(type_name: str, rules: Rules) -> bool:
    return any(_given(rules, keyword) for keyword in BY_TYPE.get(type_name, ()))


def _allowed_types(rules: Rules) -> set[str]:
    allowed = set(TYPES)
    for given in _given(rules, "type"):
        names = {given} if isinstance(given, str) else set(given)
        allowed &= names | {"integer"} if "number" in names else names
    return allowed


def _listed_values(rules: Rules) -> list[Any] | None:
    """Those that every `enum`, `const` and `type` allow, or None if no rule lists any."""
    lists = _given(rules, "enum") + [[value] for value in _given(rules, "const")]
    if not lists:
        return None
    shared = set.intersection(*({*map(_identity, values)} for values in lists))
    values = (int(x) if isinstance(x, float) and x.is_integer() else x for x in lists[0])
    types = _allowed_types(rules)
    return [x for x in values if _identity(x) in shared and _TYPE_OF[type(x)] in types]


def _identity(value: Any) -> Any:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, _identity(item)) for name, item in value.items())
    if isinstance(value, list):
        return "array", *map(_identity, value)
    return isinstance(value, bool), value


def _counts(rules: Rules, low: str, high: str, longest: int) -> tuple[int, int | None]:
    least, highs = max(_given(rules, low), default=0), _given(rules, high)
    return least, min(*highs, max(longest, least)) if highs else None


def _required(rules: Rules) -> list[str]:
    return [name for names in _given(rules, "required") for name in names]


def _schemas_of(name: str, rules: Rules) -> list[Schema]:
    return [x.get("properties", {}).get(name, x.get("additionalProperties", True)) for x in rules]


def _schemas_at(place: int, rules: Rules) -> list[Schema]:
    own = [rule.get("prefixItems", [])[place : place + 1] for rule in rules]
    return [x[0] if x else rule.get("items", True) for x, rule in zip(own, rules, strict=True)]


def _choices(schema: dict[str, Any]) -> Iterator[list[Schema]]:
    """Lists of schemas, of each of which one must hold."""
    yield from (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema)
    for keyword in DEPENDENCIES:
        for name, then in schema.get(keyword, {}).items():
            needed = {"required": then} if isinstance(then, list) else then
            yield [{"properties": {name: False}}, needed]


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(value.get("$ref"), str):
            yield value["$ref"]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _references(item)
