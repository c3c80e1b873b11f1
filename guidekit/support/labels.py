"""Label vectors: checked, normalised and matched by name."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from guidekit.support.errors import GuidekitError, brief, listing


def normalised(weights: Any, where: str) -> dict[str, float]:
    """Probabilities from a mapping of label to weight. A weight of None counts as absent."""
    if not isinstance(weights, Mapping):
        raise GuidekitError(f"{where}: expected label names with weights, not {brief(weights)}")
    numbers: dict[str, float] = {}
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
    total = sum(numbers.values())
    if not 0 < total < math.inf:
        raise GuidekitError(f"{where}: the weights of the labels must have a finite sum above 0")
    # Probabilities that were only rounded stay as given, so that outputs repeat their inputs.
    total = 1 if abs(total - 1) < 1e-4 else total
    return {name: number / total for name, number in numbers.items()}


def label_index(name: str, labels: Sequence[str], where: str) -> int:
    """The place of a label, whatever its letter case."""
    name = unicodedata.normalize("NFC", name)
    folded = [label.casefold() for label in labels]
    if name.strip().casefold() not in folded:
        raise GuidekitError(f"{where}: no label {brief(name)}; labels: {listing(labels)}")
    return folded.index(name.strip().casefold())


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
    named = target.strip().casefold() in (label.casefold() for label in labels)
    if named or not re.search("[=,/]", target):
        return labels[label_index(target, labels, where)]
    pairs = [item.rpartition("=") for item in re.split("[,/]", target) if item.strip()]
    weights = {(name if equals else last): (last if equals else 1) for name, equals, last in pairs}
    if len({name.strip().casefold() for name in weights}) < len(pairs):
        raise GuidekitError(f"{where}: a label is given twice in {brief(target)}")
    return as_vector(weights, labels, where)


def target_vector(target: Any, labels: Sequence[str], where: str) -> list[float]:
    """As `parse_target`, with a bare name standing for that label alone."""
    parsed = parse_target(target, labels, where)
    return as_vector({parsed: 1}, labels, where) if isinstance(parsed, str) else parsed


def label_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
