"""One run of the sampler: a model, settings, and the plugins that were chosen."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from guidekit.diffusion.continuous.update import UpdateRule
from guidekit.diffusion.level import Level
from guidekit.models.judges.base import Judge
from guidekit.models.loading import load_model
from guidekit.models.model import Model
from guidekit.plugin.base import Order, Plugin
from guidekit.plugin.registry import Registry
from guidekit.sampling.dispatch import calls_by_hook
from guidekit.sampling.ordering import CheckedOrder
from guidekit.sampling.settings import Settings
from guidekit.support.devices import sampling_precision, should_compile
from guidekit.support.errors import GuidekitError, listing
from guidekit.support.files import PathLike

Layout = Callable[[np.random.Generator], list[int]]
_LEAST_TEMPERATURE = 1e-6  # below it a draw is greedy, and dividing by it could overflow


class Run:
    """What the `start` hook sees. `settings` have the model's defaults filled in.

    `levels` are those of a text of usual length, since a masked model's steps follow the length.
    `labels` names the entries of a target. `judge` is the one that the user gave, if any.
    """

    order: CheckedOrder

    def __init__(
        self,
        model: Model,
        settings: Settings,
        plugins: Sequence[Plugin],
        *,
        order: Order | None = None,
        update: UpdateRule | None = None,
        has_context: bool = False,
        judge: Judge | None = None,
        labels_are_the_judges: bool = False,
        registry: Registry | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.model, self.plugins, self.update = model, plugins, update
        self.process = model.process.name
        self.has_context = has_context
        self.judge, self.labels_are_the_judges = judge, labels_are_the_judges
        self.labels = judge.labels if judge and labels_are_the_judges else model.labels
        # A rewrite takes only a share of the steps, and `start` must see the levels that are left.
        self._share_of_steps = math.prod(getattr(p, "_share_of_steps", 1) for p in plugins)
        self._registry, self._trust_remote_code = registry, trust_remote_code
        self.all_plugins = [*plugins, *filter(None, [order])]
        for plugin in self.all_plugins:
            check_process(plugin, model)
        if order is not None:
            self.order = CheckedOrder(order)

        self.unit = checked_unit(model, settings.unit)
        self.settings = _with_defaults(settings, model, self.unit)
        assert self.settings.temperature is not None
        is_tiny = self.settings.temperature < _LEAST_TEMPERATURE
        self.temperature = 0.0 if is_tiny else self.settings.temperature
        self.greedy = is_tiny or self.settings.top_k == 1 or self.settings.top_p == 0
        if (settings.length or 0) > model.max_length:
            raise GuidekitError(f"length is over the model's limit of {model.max_length:,} tokens")
        self.levels = self.levels_for(settings.length or self._usual_length())
        self.bf16 = _checked_precision(model, settings) == "bf16"
        if should_compile(model.device, settings.compile):
            model.compile()
        if settings.cuda_graphs:
            model.use_cuda_graphs()

        self.slots = 1
        self.predicts_everywhere = False
        self.layout: Layout | None = None
        self.allowed: Tensor | None = None
        self.typed: Sequence[str] = ()
        self.withholding = False
        self._steered_by: list[Mapping[str, float] | None] = []
        self.calls = calls_by_hook(plugins)
        for start in self.calls["start"]:
            start(run=self)

    # What a plugin may ask for in `start`.

    def ask_for_rows(self, slots: int) -> None:
        """Sample at least this many rows for each text, for `select` to choose among."""
        self.slots = max(self.slots, slots)

    def predict_everywhere(self) -> None:
        """On a masked model, give x0 an entry for every place, not only those that may open."""
        self.predicts_everywhere = True

    def withhold_label(self) -> None:
        """Unless a plugin of this run combines, never give the denoiser the label."""
        self.withholding = True

    def steer_by(self, target: Mapping[str, float] | None) -> None:
        """Say that the plugin steers toward a target of its own, or with None, the text's."""
        self._steered_by.append(target)

    def give_tokens(
        self, layout: Layout, allowed: Tensor | None = None, typed: Sequence[str] = ()
    ) -> None:
        """`layout(rng)` lists a text's tokens, with a negative number for each that is free.

        Row k of the (kinds, vocabulary) mask `allowed` lists what a place marked −1 − k may hold.
        `typed` has the text of each run of given tokens, for a tokenizer that would respell it.
        """
        if self.layout:
            raise GuidekitError("another plugin gives tokens already")
        self.layout, self.allowed, self.typed = layout, allowed, typed

    def draw_length(self, rng: np.random.Generator, least: int = 1) -> int:
        """The length that was asked for, or that of a real text of at least `least` tokens."""
        if self.settings.length:
            return self.settings.length
        if self.unit is None:
            return min(max(least, self.model.default_length), self.model.max_length)
        counts = np.array(self.model.statistics[self.unit].lengths[least:])
        if not counts.any():
            return min(least, self.model.max_length)
        return least + int(rng.choice(len(counts), p=counts / counts.sum()))

    def load_partner(self, name: PathLike) -> Model:
        """Another model that can read this one's state."""
        partner = load_model(
            name,
            device=str(self.model.device),
            precision=self.settings.precision,
            trust_remote_code=self._trust_remote_code,
            plugins=self._registry or (),
        )
        if partner.process.name != self.process:
            raise GuidekitError(
                f"{name} is a {partner.process.name} model, not a {self.process} one"
            )
        self.model.check_partner(partner)
        return partner

    # What the loop reads of those requests.

    @property
    def withholds_label(self) -> bool:
        return self.withholding and not self.calls["combine"]

    @property
    def own_target(self) -> dict[str, float] | None:
        """The plugins' own targets, evenly mixed, if nothing steers by the text's."""
        label_is_used = self.labels and not (self.withholds_label or self.labels_are_the_judges)
        if label_is_used or not self._steered_by or None in self._steered_by:
            return None
        mixed: dict[str, float] = {}
        for target in filter(None, self._steered_by):
            for label, weight in target.items():
                mixed[label] = mixed.get(label, 0) + weight / len(self._steered_by)
        return mixed

    def levels_for(self, free: int) -> list[Level]:
        """The levels of a text with this many tokens to write."""
        settings = self.settings
        if settings.steps and self._share_of_steps < 1:
            steps = max(1, math.ceil(settings.steps * self._share_of_steps))
            settings = replace(settings, steps=steps)
        return self.model.process.levels(settings, free)

    def allowed_tokens(self, known: Tensor) -> Tensor | None:
        """For entries of `step.known`, a (..., vocabulary) mask of what each place may hold."""
        return None if self.allowed is None else self.allowed[(-1 - known).clamp(min=0)]

    def _usual_length(self) -> int:
        if self.unit is None:
            return self.model.default_length
        texts_up_to = np.cumsum(self.model.statistics[self.unit].lengths)
        return int(np.searchsorted(texts_up_to, texts_up_to[-1] / 2))


def check_process(plugin: Plugin, model: Model) -> None:
    process = model.process.name
    if not plugin.processes or process in plugin.processes:
        return
    message = (
        f"{plugin.name} is for the {' or '.join(plugin.processes)} process, "
        f"and {model.name} is a {process} model"
    )
    declared_by = next(cls for cls in type(plugin).__mro__ if "processes" in vars(cls))
    if declared_by.__module__ == Plugin.__module__:
        both = (*plugin.processes, process)
        message += f"; if it works on both, add processes = {both} to its class".replace("'", '"')
    raise GuidekitError(message)


def checked_unit(model: Model, unit: str | None) -> str | None:
    if unit is not None and not model.statistics:
        raise GuidekitError(f"{model.name} knows no lengths of a {unit}; give --length, not --unit")
    if unit is not None and unit not in model.statistics:
        units = listing(model.statistics)
        raise GuidekitError(f"the model was trained on no {unit}; its units: {units}")
    return unit or model.unit


def _checked_precision(model: Model, settings: Settings) -> str:
    """The run's precision, if the model was loaded in a way that allows it."""
    precision = sampling_precision(model.device, settings.precision)
    held_in_bf16 = model.embeddings.dtype == torch.bfloat16
    loaded = "int8" if model.int8 else "bf16" if held_in_bf16 else None
    if loaded not in (None, precision):
        raise GuidekitError(
            f"{model.name} was loaded in {loaded}; give precision {loaded} here too"
        )
    if precision == "int8" and not model.int8:
        raise GuidekitError(f"{model.name} was not loaded in int8; give load_model precision int8")
    if precision == "int8" and settings.compile:
        raise GuidekitError("int8 cannot be compiled; give --precision int8 or --compile, not both")
    return precision


def _with_defaults(settings: Settings, model: Model, unit: str | None) -> Settings:
    defaults = model.defaults(unit)
    unset = [name for name, value in settings.values().items() if value is None]
    return replace(settings, **{name: defaults[name] for name in unset if name in defaults})
