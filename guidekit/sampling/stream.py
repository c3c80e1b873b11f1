"""Run planned texts in batches of one length, and give them back in their order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import Plan
from guidekit.sampling.run import Run
from guidekit.sampling.step import Step

_WINDOW = 32  # batches' worth of plans that are held, to find texts of equal length


@dataclass(frozen=True)
class Sample:
    """A generated text. `passes` is its cost by network, and `settings` is what made it."""

    text: str
    target: dict[str, float]
    seed: int
    index: int
    passes: dict[str, int] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)

    def record(self) -> dict[str, Any]:
        """The sample as a row of JSON Lines."""
        return dict(vars(self))


def stream(run: Run, plans: Iterator[Plan], settings: Mapping[str, Any]) -> Iterator[Sample]:
    rows = 64 if run.model.device.type == "cpu" else 1024
    size = run.settings.batch_size or max(1, rows // run.slots)
    while window := list(islice(plans, _WINDOW * size)):
        waiting: dict[int, list[Plan]] = defaultdict(list)
        for plan in window:
            waiting[len(plan.tokens)].append(plan)
        done: dict[int, Sample] = {}
        for plan in window:
            if plan.index not in done:
                alike = waiting[len(plan.tokens)]
                batch, alike[:] = alike[:size], alike[size:]
                done |= {sample.index: sample for sample in _sampled(run, batch, settings)}
            yield done.pop(plan.index)


def _sampled(run: Run, plans: list[Plan], settings: Mapping[str, Any]) -> Iterator[Sample]:
    step = Step(run, plans)
    for plan, text in zip(plans, run.model.decode(denoise(step)), strict=True):
        target = dict(zip(run.model.labels, plan.target, strict=True))
        yield Sample(text, target, run.settings.seed, plan.index, dict(step.passes), settings)
