"""Label vectors: checked, normalised and matched by name."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from guidekit.support.errors import GuidekitError, brief, listing


@lru_cache(maxsize=4096)
def label_key(name: str) -> str:
    """Names with one key match: case, spacing, Unicode form and a final full stop do not count."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<=[^\W\d])\.$", "", key)


def repeated_name(names: Iterable[str]) -> str | None:
    """The first name that matches an earlier one."""
    seen = set()
    for name in names:
        if label_key(name) in seen:
            return name
        seen.add(label_key(name))
    return None


def label_names(given: str | Iterable[object], where: str) -> list[str]:
    """Distinct names, from a list or from `a,b,c`."""
    items = given.split(",") if isinstance(given, str) else given
    names = [unicodedata.normalize("NFC", str(item).strip()) for item in items]
    if "" in names:
        raise GuidekitError(f"{where}: name {names.index('') + 1} is empty")
    if name := repeated_name(names):
        raise GuidekitError(f"{where}: the label {brief(name)} is given twice")
    return names


def normalised(weights: Any, where: str) -> dict[str, float]:
    """Probabilities from a mapping of label to weight. A weight of None counts as absent."""
    numbers = checked_weights(weights, where)
    total = sum(numbers.values())
    if not 0 < total < math.inf:
        raise GuidekitError(f"{where}: the weights of the labels must have a finite sum above 0")
    # Probabilities that were only rounded stay as given, so that outputs repeat their inputs.
    if abs(total - 1) < 1e-4:
        return numbers
    return {name: number / total for name, number in numbers.items()}


def checked_weights(weights: Any, where: str) -> dict[str, float]:
    """The weights as numbers from 0 up, without those that are None."""
    if not isinstance(weights, Mapping):
        raise GuidekitError(f"{where}: expected label names with weights, not {brief(weights)}")
    numbers = {}
    for name, weight in weights.items():
        if weight is None:
            continue
        try:
            number = float(weight)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise GuidekitError(
                f"{where}: the weight of {brief(name)} must be a number from 0 up, "
                f"not {brief(weight)}"
            )
        numbers[str(name).strip()] = number
    return numbers


def label_index(name: str, labels: Sequence[str], where: str) -> int:
    """The place of the label that matches a name."""
    if name in labels:
        return labels.index(name)
    keys = [label_key(label) for label in labels]
    if label_key(name) not in keys:
        raise GuidekitError(f"{where}: no label {brief(name)}; labels: {listing(labels)}")
    return keys.index(label_key(name))


def as_vector(weights: Any, labels: Sequence[str], where: str) -> list[float]:
    """Normalised weights in the order of `labels`."""
    vector = [0.0] * len(labels)
    for name, probability in normalised(weights, where).items():
        vector[label_index(name, labels, where)] += probability
    return vector


def parse_target(target: Any, labels: Sequence[str], where: str) -> str | list[float]:
    """The label of a bare name, or the vector of weights: a mapping, or `joy=0.7,sadness=0.3`."""
    if not isinstance(target, str):
        return as_vector(target, labels, where)
    is_label = label_key(target) in map(label_key, labels)
    if is_label or not re.search("[=,/]", target):
        return labels[label_index(target, labels, where)]
    pairs = [_name_and_weight(item) for item in re.split("[,/]", target) if item.strip()]
    if repeated_name(name for name, _ in pairs) is not None:
        raise GuidekitError(f"{where}: a label is given twice in {brief(target)}")
    return as_vector(dict(pairs), labels, where)


def _name_and_weight(item: str) -> tuple[str, str]:
    name, equals, weight = item.rpartition("=")
    return (name, weight) if equals else (item, "1")


def target_vector(target: Any, labels: Sequence[str], where: str) -> list[float]:
    """As `parse_target`, with a bare name standing for that label alone."""
    parsed = parse_target(target, labels, where)
    return as_vector({parsed: 1}, labels, where) if isinstance(parsed, str) else parsed


def by_name(labels: Sequence[str], vector: Sequence[float]) -> dict[str, float] | None:
    """A target's weights by label, without the free labels, which are NaN. None if it has none."""
    pairs = zip(labels, vector, strict=True)
    return {label: weight for label, weight in pairs if not math.isnan(weight)} or None


def target_title(target: Mapping[str, float]) -> str:
    """A target in a word, for a terminal."""
    return max(target, key=target.__getitem__)
