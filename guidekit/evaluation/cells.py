"""One cell of a comparison: a method at a scale and a setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from guidekit.evaluation.measure import Judged, Measure, pooled
from guidekit.support.terminal import printable

UNCONDITIONAL = "unconditional"
PLAIN = "plain conditioning"
NO_GUIDANCE = "no guidance"  # stands for both where there is no label and no context
REAL = "real texts"
BUILT_IN_ROWS = (UNCONDITIONAL, PLAIN, NO_GUIDANCE, REAL)
REFERENCES = (PLAIN, NO_GUIDANCE)  # a comparison has one of them, to set the other rows against
SAMPLES, CACHE, INPUTS = "samples", "cache", "inputs"


class _HasSetting(Protocol):
    @property
    def setting(self) -> Mapping[str, str]: ...


Varied = TypeVar("Varied", bound=_HasSetting)


@dataclass
class Cell:
    """`file` holds the samples. Real texts have none, and no cost. Masked models have no drift.

    A row of the comparison joins the cells in `by_seed`. `sources` are the texts that were
    rewritten, if any were. `environment` is that which made the samples, if it was recorded.
    `setting` has its varied values, with any `budget` and `k`. If it `is_tuned`, they were chosen.
    """

    method: str
    scale: float | None
    judged: Judged
    measures: dict[str, Measure]
    file: str | None = None
    cost: dict[str, float] = field(default_factory=dict)
    drift: dict[str, list[float]] = field(default_factory=dict)
    contexts: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    environment: dict[str, str] | None = None
    by_seed: dict[int, "Cell"] = field(default_factory=dict)
    unpooled: dict[str, Measure] = field(default_factory=dict)  # by text, if it has no seeds
    setting: dict[str, str] = field(default_factory=dict)
    is_tuned: bool = False
    made_with: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return row_name(self.method, self.scale, self.setting)


def row_name(method: str, scale: float | None, setting: Mapping[str, str]) -> str:
    """As in `particles @ 2 (temperature=0.7, potential=max)`."""
    short = {name.removeprefix(f"{method}."): value for name, value in setting.items()}
    if len(short) < len(setting):
        short = dict(setting)
    values = ", ".join(f"{name}={value}" for name, value in short.items() if name != "scale")
    name = method if scale is None else f"{method} @ {scale:g}"
    return printable(f"{name} ({values})" if values else name)


def agree(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two settings have the same value for every name that is in both."""
    return all(first[name] == second[name] for name in first.keys() & second.keys())


def at_setting(baselines: Sequence[Varied], setting: Mapping[str, str]) -> Varied:
    """The baseline at the same varied setting, or else the first."""
    return next((own for own in baselines if agree(own.setting, setting)), baselines[0])


def joined(by_seed: dict[int, Cell], input_numbers: np.ndarray | None = None) -> Cell:
    """The texts of all seeds, one seed after another, with their measures pooled by input."""
    cells = list(by_seed.values())
    first = cells[0]
    texts = [text for cell in cells for text in cell.judged.texts]
    scores = np.concatenate([cell.judged.scores for cell in cells])
    targets = None
    if first.judged.has_targets:
        targets = np.concatenate([cell.judged.targets for cell in cells])
    return replace(
        first,
        judged=Judged(texts, targets, scores, first.judged.labels, kind=first.judged.kind),
        measures={
            name: pooled([cell.measures[name] for cell in cells], input_numbers)
            for name in first.measures
        },
        cost=means([cell.cost for cell in cells]),
        drift=means([cell.drift for cell in cells]),
        contexts=[context for cell in cells for context in cell.contexts],
        sources=[source for cell in cells for source in cell.sources],
        by_seed=by_seed,
    )


def by_input(cell: Cell, input_numbers: np.ndarray) -> Cell:
    """The same for texts that have no seed."""
    measures = {name: pooled([own], input_numbers) for name, own in cell.measures.items()}
    return replace(cell, measures=measures, unpooled=cell.measures)


def means(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Each key's mean over the records. Where a record lacks it, it counts as 0."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: np.mean([own.get(key, 0) for own in records], axis=0).tolist() for key in keys}
