"""The checks of guidance methods, schedules and orders. Each compares short runs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from guidekit.diffusion.continuous.update import Move
from guidekit.diffusion.masked.drawing import Draw
from guidekit.diffusion.masked.process import Unmasking
from guidekit.diffusion.prediction import Prediction
from guidekit.models.model import Model
from guidekit.plugin.base import Guidance, Order, Plugin, Schedule
from guidekit.plugin.conformance.names import AT_REST, INDEPENDENT, REPEATS, UNCHANGED, Checks
from guidekit.plugin.conformance.stand_ins import judge_stand_in
from guidekit.plugin.registry import Registry, Spec
from guidekit.sampling.batch import Batch
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import plans
from guidekit.sampling.requests import Requests
from guidekit.sampling.run import Run
from guidekit.sampling.settings import Settings
from guidekit.sampling.step import Step
from guidekit.support.errors import GuidekitError

_TEXTS, _LENGTH, _STEPS = 3, 12, 8
_CONTEXTS = ["Tom came home.", "It rained all day, and the roof leaked.", "No."]
_ROUNDING = 2e-3


class _Falling(Schedule):
    top: float

    def at(self, progress: float) -> float:
        return self.top * (1 - progress)


class _Trace(Guidance):
    """Keeps each step's prediction, where the state may change, and its next state."""

    processes = ()

    def start(self) -> None:
        self.steps: list[Tensor] = []

    def observe(self, step: Step, prediction: Prediction, state: Tensor) -> None:
        x0 = prediction.x0 * step.changing[..., None]
        by_position = x0.new_zeros(len(x0), step.length, x0.shape[-1])
        by_position.scatter_(1, step.places[..., None].expand_as(x0), x0)
        both = torch.cat([by_position.flatten(1), state.flatten(1).float()], -1)
        self.steps.append(both[:: step.slots])


class _SameRequests(Guidance):
    """Asks of the loop what another run's plugins did, since that holds at weight 0 too."""

    processes = ()

    def like(self, run: Run) -> "_SameRequests":
        self.other = run
        return self

    def start(self, run: Run) -> None:
        if self.other.layout:
            run.give_tokens(self.other.layout, self.other.allowed)
        if self.other.withholds_label:
            run.withhold_label()


class SamplingChecks:
    def __init__(self, spec: Spec, model: Model, registry: Registry) -> None:
        self.model, self.registry = model, registry
        process = model.process.name
        plugin = registry.create(spec, Plugin, process)
        self.checks_an_order = isinstance(plugin, Order)
        self.plugins: list[Plugin] = [] if isinstance(plugin, Order) else [plugin]
        if not isinstance(plugin, Guidance):
            self.plugins.insert(0, registry.create("cfg", Guidance, process))
        self.judge = None
        if isinstance(plugin, Guidance) and plugin.judge_use == "required":
            self.judge = judge_stand_in(model.labels or ["one", "other"])
        self.order = plugin if isinstance(plugin, Order) else None
        if self.order is None and "order" in model.process.arguments:
            self.order = registry.create("confidence", Order)  # it needs x0 at every mask

    def all(self) -> Checks:
        checks: Checks = {REPEATS: self.repeats, INDEPENDENT: self.independent}
        if not self.checks_an_order:
            checks[AT_REST] = self.at_rest
        return checks | {UNCHANGED: self.unchanged}

    def repeats(self) -> str | None:
        first, second = (self._trace(self._run(self.plugins)) for _ in range(2))
        if not torch.equal(first, second):
            return "two runs differ; draw with step.normal, and keep state in step.store"
        return None

    def independent(self) -> str | None:
        together = self._trace(self._run(self.plugins))
        alone = [self._trace(self._run(self.plugins), slice(i, i + 1)) for i in range(_TEXTS)]
        if not torch.allclose(together, torch.cat(alone), atol=_ROUNDING):
            return "a text differs alone and in a batch; do not reduce over dimension 0"
        return None

    def at_rest(self) -> str | None:
        run = self._run(self.plugins, weight=0)
        reference: list[Plugin] = [_SameRequests().like(run)]
        if run.withholding and run.calls["combine"]:  # a method that is never conditional
            reference.append(self.registry.create("none", Guidance))
        expected = self._trace(self._run(reference, weight=0))
        if not torch.allclose(self._trace(run), expected, atol=_ROUNDING):
            return "it acts at weight 0; use step.scale(S) or step.weight"
        return None

    def unchanged(self) -> str | None:
        run, changed = self._run(self.plugins), list[str]()
        for hook, calls in run.calls.items():
            calls[:] = [replace(c, function=_watched(c.function, hook, changed)) for c in calls]
        if self.order:
            methods = run.order.methods
            methods |= {name: _watched(method, name, changed) for name, method in methods.items()}
        self._trace(run)
        return (
            f"{changed[0]} changes a tensor that it is given; make a new one" if changed else None
        )

    def _run(self, plugins: list[Plugin], weight: float = 1) -> Run:
        length = min(_LENGTH, self.model.max_length)
        settings = Settings(n=_TEXTS, steps=_STEPS, length=length, precision="fp32")
        return Run(
            self.model,
            settings,
            [*plugins, _Falling(top=weight), _Trace()],
            order=self.order,
            has_context=self._has_room_for_contexts(length),
            judge=self.judge,
            labels_are_the_judges=bool(self.judge and not self.model.labels),
            registry=self.registry,
        )

    def _has_room_for_contexts(self, length: int) -> bool:
        if "contexts" not in self.model.process.arguments:
            return False
        longest = max(len(self.model.codec.frame(context).context) for context in _CONTEXTS)
        return longest + length < self.model.max_length

    def _trace(self, run: Run, texts: slice = slice(None)) -> Tensor:
        """(texts, steps, everything) predictions and states."""
        requests = Requests(
            self.model,
            run.settings,
            contexts=_CONTEXTS if run.has_context else None,
            judge=self.judge,
        )
        denoise(Batch(run, list(plans(run, requests))[texts]))
        trace = run.plugins[-1]
        assert isinstance(trace, _Trace)
        return torch.stack(trace.steps, 1)


def _watched(function: Callable[..., Any], name: str, changed: list[str]) -> Callable[..., Any]:
    """The function, which now adds its name to `changed` if it changes a tensor in place."""

    @wraps(function)
    def watched(*arguments: Any) -> Any:
        before = [(tensor, tensor.clone()) for tensor in _tensors(list(arguments))]
        result = function(*arguments)
        if not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in before):
            changed.append(name)
        return result

    return watched


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Prediction):
        yield value.x0
        with suppress(GuidekitError):
            yield value.logits
    elif isinstance(value, Step):
        yield from _tensors([value.x_t, value.previous, value.condition])
        yield from _tensors([value.known, value.free, value.model.embeddings])
    elif isinstance(value, Move | Unmasking | Draw):
        yield from _tensors(vars(value))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
