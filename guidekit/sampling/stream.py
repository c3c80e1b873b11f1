"""Run planned texts in batches of one length, and give them back in their order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

from guidekit.sampling.batch import Batch
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import Plan
from guidekit.sampling.run import Run
from guidekit.support.labels import by_name

_ROWS = {"cpu": 64, "cuda": 1024}
_WINDOW = 32  # batches' worth of plans that are held, to find texts of equal length


@dataclass(frozen=True)
class Sample:
    """A generated text. `passes` is its cost by network, and `settings` is what made it.

    `target` is None if nothing steered it toward labels, and `context` if it had none. `source` is
    the text that it is a rewrite of.
    """

    text: str
    target: dict[str, float] | None
    seed: int
    index: int
    passes: dict[str, int] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)
    context: str | None = None
    source: str | None = None

    def record(self) -> dict[str, Any]:
        """The sample as a row of JSON Lines."""
        absent = [name for name in ("context", "source") if getattr(self, name) is None]
        return {name: value for name, value in vars(self).items() if name not in absent}


def stream(run: Run, plans: Iterator[Plan], settings: Mapping[str, Any]) -> Iterator[Sample]:
    size = run.settings.batch_size or max(1, _ROWS[run.model.device.type] // run.slots)
    while window := list(islice(plans, _WINDOW * size)):
        waiting: dict[tuple[int, int], list[Plan]] = defaultdict(list)
        for plan in window:
            waiting[_shape(plan)].append(plan)
        done: dict[tuple[int, int], Sample] = {}
        for plan in window:
            if _name(plan) not in done:
                alike = waiting[_shape(plan)]
                fitting = run.model.process.most_texts(run, *_shape(plan)) or size
                batch = alike[: min(size, fitting)]
                del alike[: len(batch)]
                done |= zip(map(_name, batch), _sampled(run, batch, settings), strict=True)
            yield done.pop(_name(plan))


def _name(plan: Plan) -> tuple[int, int]:
    return plan.index, plan.variant


def _shape(plan: Plan) -> tuple[int, int]:
    return len(plan.tokens), plan.free_count


def _sampled(run: Run, plans: list[Plan], settings: Mapping[str, Any]) -> Iterator[Sample]:
    batch = Batch(run, plans)
    rows = denoise(batch).tolist()
    texts = run.model.codec.decode(rows)
    for number, (plan, text) in enumerate(zip(plans, texts, strict=True)):
        if not all(piece.strip() in text for piece in plan.typed):
            text = _as_typed(run, plan, rows[number])
        yield as_sample(run, plan, text, batch.cost(number), settings)


def as_sample(
    run: Run, plan: Plan, text: str, cost: dict[str, int], settings: Mapping[str, Any]
) -> Sample:
    target = run.own_target or by_name(run.labels, plan.target)
    return Sample(text, target, run.settings.seed, plan.index, cost, settings, plan.context or None)


def _as_typed(run: Run, plan: Plan, tokens: list[int]) -> str:
    """The text with its given words as the user typed them, and not, say, in lower case."""
    typed, parts, start = iter(plan.typed), [], 0
    for is_given, span in groupby(plan.tokens, key=lambda token: token >= 0):
        end = start + len(list(span))
        before, through = run.model.codec.decode([tokens[:start], tokens[:end]])
        parts.append(next(typed) if is_given else through[len(before) :])
        start = end
    return "".join(parts).strip()
