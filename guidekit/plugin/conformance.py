"""The conformance kit: what every plugin must do to be compared fairly with the others."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from guidekit.diffusion.continuous.update import Move
from guidekit.diffusion.prediction import Prediction
from guidekit.evaluation.measure import Judged
from guidekit.evaluation.scoring import call_metric, measured
from guidekit.models.folder import load_model
from guidekit.models.model import Model
from guidekit.plugin.base import Guidance, Metric, Plugin, Schedule
from guidekit.plugin.registry import PluginFiles, Registry, Spec
from guidekit.sampling.dispatch import Call
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import plans
from guidekit.sampling.run import Run
from guidekit.sampling.settings import Settings
from guidekit.sampling.step import Step
from guidekit.support.errors import GuidekitError
from guidekit.support.files import PathLike

SHAPES, FINITE = "shapes, dtypes and devices", "finite values"
REPEATS, INDEPENDENT = "the same result for the same seed", "rows are independent"
AT_REST, UNCHANGED = "no effect at weight 0", "inputs are left unchanged"
_TEXTS, _LENGTH, _STEPS = 3, 12, 8


def check_plugin(
    plugin: Spec,
    *,
    plugins: PluginFiles = (),
    model: PathLike | Model = "builtin",
    device: str = "auto",
) -> dict[str, str | None]:
    """Each check's name, with its fault or None. A bare name gets the plugin's `example`."""
    registry = Registry(plugins)
    if isinstance(plugin, str) and ":" not in plugin:
        plugin += ":" + registry.find_spec(plugin, Plugin).example
    made = registry.create(plugin, Plugin)
    loaded = model if isinstance(model, Model) else load_model(model, device=device)
    checks = (
        _metric_checks(made, loaded)
        if isinstance(made, Metric)
        else _checks(made, loaded, registry)
    )
    faults: dict[str, str | None] = dict.fromkeys([SHAPES, FINITE, *checks])
    for name, check in checks.items():
        try:
            faults[name] = check()
        except GuidekitError as error:
            faults[FINITE if "NaN" in str(error) else SHAPES] = str(error)
            faults[name] = "not checked, as the plugin does not run"
    return faults


def assert_conforms(plugin: Spec, **options: Any) -> None:
    """For a test: raise AssertionError with each fault that `check_plugin` finds."""
    if faults := [f"{k}: {v}" for k, v in check_plugin(plugin, **options).items() if v]:
        raise AssertionError("\n".join(faults))


class _Weight(Schedule):
    f: float

    def at(self, progress: float) -> float:
        return self.f * (1 - progress)


class _Trace(Guidance):
    def start(self) -> None:
        self.states: list[Tensor] = []

    def observe(self, step: Step, prediction: Prediction, state: Tensor) -> None:
        self.states.append(torch.cat([prediction.x0, state], -1)[:: step.slots].clone())


def _checks(
    plugin: Plugin, model: Model, registry: Registry
) -> dict[str, Callable[[], str | None]]:
    chosen = (
        [registry.create("cfg", Guidance), plugin] if isinstance(plugin, Schedule) else [plugin]
    )

    def trace(
        plugins: list[Plugin], f: float, texts: slice = slice(None), watch: Any = None
    ) -> tuple[Run, Tensor]:
        """The run, and the (texts, steps, length, 2·dimensions) predictions and states."""
        settings = Settings(
            n=_TEXTS, steps=_STEPS, length=min(_LENGTH, model.max_length), precision="fp32"
        )
        run = Run(model, settings, [*plugins, _Weight(f=f), observer := _Trace()])
        if watch:
            run.calls = {hook: [watch(call) for call in calls] for hook, calls in run.calls.items()}
        denoise(Step(run, list(plans(run, None, None)[1])[texts]))
        return run, torch.stack(observer.states, 1)

    def repeats() -> str | None:
        same = torch.equal(trace(chosen, 1)[1], trace(chosen, 1)[1])
        return (
            None if same else "two runs differ; draw with step.normal, and keep state in step.store"
        )

    def independent() -> str | None:
        alone = torch.cat([trace(chosen, 1, slice(i, i + 1))[1] for i in range(_TEXTS)])
        same = torch.allclose(trace(chosen, 1)[1], alone, atol=2e-3)
        return (
            None if same else "a text differs alone and in a batch; do not reduce over dimension 0"
        )

    def at_rest() -> str | None:
        run, resting = trace(chosen, 0)
        if run.layout:  # given tokens hold in masked steps too
            return None
        plain: list[Plugin] = [registry.create("none", Guidance)] if run.withholding else []
        same = torch.allclose(resting, trace(plain, 0)[1], atol=2e-3)
        return None if same else "it acts at weight 0; use step.scale(S) or step.weight"

    def unchanged() -> str | None:
        changed: list[str] = []
        trace(chosen, 1, watch=partial(_Watched.of, changed=changed))
        return (
            f"{changed[0]} changes a tensor that it is given; make a new one" if changed else None
        )

    return {REPEATS: repeats, INDEPENDENT: independent, AT_REST: at_rest, UNCHANGED: unchanged}


@dataclasses.dataclass(frozen=True)
class _Watched(Call):
    """A call that notes its hook if it changes a tensor in place."""

    changed: list[str]

    @classmethod
    def of(cls, call: Call, changed: list[str]) -> "_Watched":
        return cls(**vars(call), changed=changed)

    def __call__(self, **given: Any) -> Any:
        before = [(tensor, tensor.clone()) for tensor in _tensors(given)]
        result = super().__call__(**given)
        if not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in before):
            self.changed.append(self.hook)
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Step):
        yield from (value.x_t, value.previous, value.condition, value.model.embeddings)
    elif isinstance(value, Prediction):
        yield value.x0
        with suppress(GuidekitError):
            yield value.logits
    elif isinstance(value, Move):
        yield value.mean
    elif isinstance(value, dict):
        for item in value.values():
            yield from _tensors(item)


def _metric_checks(metric: Metric, model: Model) -> dict[str, Callable[[], str | None]]:
    texts = ["Tom was glad, so glad.", "", "Zoë lost her keys. She cried.", "No"]
    vectors = np.random.default_rng(0).dirichlet(np.ones(len(model.labels)), (2, len(texts)))
    original = Judged(texts, vectors[0], vectors[1], model.labels)
    with mock.patch("guidekit.models.language.load_pretrained", partial(_stand_in, model)):
        call_metric(metric, "load", str(model.device))

    def run(judged: Judged) -> dict[str, list[float]]:
        return {name: m.totals.tolist() for name, m in measured(metric, judged).items()}

    def repeats() -> str | None:
        return (
            None
            if run(copy.deepcopy(original)) == run(copy.deepcopy(original))
            else "two runs differ"
        )

    def unchanged() -> str | None:
        run(judged := copy.deepcopy(original))
        same = (
            judged.texts == texts and (np.stack([judged.targets, judged.scores]) == vectors).all()
        )
        return None if same else "measure changes what it is given"

    return {REPEATS: repeats, UNCHANGED: unchanged}


def _stand_in(model: Model, *_: str) -> tuple[Any, Any]:
    """An untrained language model, so that the kit needs no download."""
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(model.tokenizer), eos_token="!"
    )
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **sizes)).eval(), tokenizer
