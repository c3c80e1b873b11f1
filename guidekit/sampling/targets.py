"""Whose labels a run's targets name: the model's, or else the judge's."""

from dataclasses import dataclass
from typing import Any, Self

from guidekit.models.judges.base import Judge
from guidekit.models.model import Model
from guidekit.models.statistics import clear_targets
from guidekit.support.errors import GuidekitError
from guidekit.support.labels import label_key, named_weights, parse_target


@dataclass(frozen=True)
class TargetLabels:
    """With a `judge`, the targets name its labels, and the denoiser gets none."""

    model: Model
    judge: Judge | None = None

    @classmethod
    def for_target(cls, model: Model, judge: Judge | None, where: str, target: Any) -> Self:
        """The model's if they fit this target, and else the judge's."""
        if judge is None or fits(target, model.labels):
            return cls(model)
        either = {label_key(name): name for name in [*judge.target_names, *model.labels]}
        where_either = f"{where}, for the judge {judge.name} or the model"
        named = named_weights(target, list(either.values()), where_either)
        if all(map(judge.knows, named)):
            return cls(model, judge)
        if named.keys() <= set(model.labels):
            return cls(model)  # which says what is wrong with the weights
        raise GuidekitError(f"{where}: it mixes labels of the judge {judge.name} and of the model")

    @classmethod
    def for_no_target(cls, model: Model, judge: Judge | None) -> Self:
        """The model's, unless there is a judge that cannot score them."""
        if judge is None:
            return cls(model)
        is_scored = model.labels and all(map(judge.knows, model.labels))
        return cls(model) if is_scored else cls(model, judge)

    @property
    def names(self) -> list[str]:
        return (self.judge or self.model).labels

    def parse(self, target: Any, where: str) -> str | list[float]:
        """The label of a model's bare name, or a vector of weights with NaN for a free label."""
        if self.judge:
            return self.judge.target_vector(target, f"{where}, for the judge {self.judge.name}")
        return self.model.parse_target(target, where)

    def vectors_for(self, label: str, unit: str | None) -> list[list[float]]:
        """What a bare label of the model stands for."""
        return clear_targets(self.model.statistics, self.names, label, unit)


def fits(target: Any, labels: list[str]) -> bool:
    try:
        parse_target(target, labels, "")
    except GuidekitError:
        return False
    return True
