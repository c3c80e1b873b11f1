"""`sample`: from a user's arguments to a stream of texts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from guidekit import __version__
from guidekit.data.options import Reading
from guidekit.diffusion.continuous.process import Continuous
from guidekit.diffusion.continuous.update import UpdateRule
from guidekit.diffusion.masked.process import Masked
from guidekit.models.defaults import method_options
from guidekit.models.judges.loading import JudgeSource, Labels
from guidekit.models.loading import load_model
from guidekit.models.model import Model
from guidekit.plugin.base import Guidance, Order, Plugin, Schedule
from guidekit.plugin.registry import PluginFiles, Registry, Spec, as_registry, parse
from guidekit.sampling import record
from guidekit.sampling.dispatch import as_observer
from guidekit.sampling.judging import check_judge_is_read, run_judge
from guidekit.sampling.plan import Plan, plans
from guidekit.sampling.requests import Contexts, Requests, Target, Targets
from guidekit.sampling.run import Run, checked_unit
from guidekit.sampling.settings import Settings
from guidekit.sampling.stream import Sample, stream
from guidekit.support import files, formats
from guidekit.support.distributed import shared_out
from guidekit.support.errors import GuidekitError
from guidekit.tracing.viewing import Viewing

Maker = Callable[[Iterator[Plan]], Iterator[Sample]]


@dataclass
class Samples(Iterator[Sample]):
    """Texts in their order, each made when it is asked for. `total` says how many will come."""

    run: Run
    requests: Requests
    settings: dict[str, Any]
    _plans: Iterator[Plan]
    _make: Maker
    _viewing: Viewing

    @property
    def total(self) -> int:
        return self.requests.count

    def skip(self, count: int) -> None:
        """Begin at the text with this index. Call it before any text is read."""
        self._plans = islice(self._plans, count, None)

    def made_by(self, make: Maker) -> "Samples":
        """The same run, with another way from its plans to its texts."""
        return replace(self, _make=make)

    @cached_property
    def _samples(self) -> Iterator[Sample]:
        return self._viewing.follow(shared_out(self._plans, self._make), self.total)

    def __next__(self) -> Sample:
        return next(self._samples)


def sample(
    target: Target | None = None,
    *,
    model: files.PathLike | Model = "builtin",
    family: Spec | None = None,
    trust_remote_code: bool = False,
    guidance: Spec | Iterable[Spec] = "cfg",
    scale: float | None = None,
    schedule: Spec | None = None,
    mask_last: int | str | None = None,
    judge: JudgeSource | None = None,
    labels: Labels = None,
    order: Spec | None = None,
    targets: Targets | None = None,
    contexts: Contexts | None = None,
    prompt: str | None = None,
    template: str | None = None,
    plugins: PluginFiles | Registry = (),
    observers: Iterable[Guidance | Callable[..., None]] = (),
    watch: bool = False,
    trace: files.PathLike | None = None,
    device: str = "auto",
    update: UpdateRule | None = None,
    digests: Mapping[str, str] | None = None,
    **settings: Any,
) -> Samples:
    """Generate texts for one target, for a list or file of targets, or for each label in turn.

    The arguments are the flags of `guidekit sample`. `guidance=()` is plain conditioning.
    `observers` only watch, and are not recorded with the settings. `digests` come from a row's
    recorded arguments, and refuse a model or a file that has changed since. Every argument is
    checked before this returns.
    """
    specs = files.as_list(guidance)
    record.refuse_unrecorded(*specs, schedule, order, family, targets, contexts, update, judge)
    reading = Reading.take(settings, "sample")
    checked = Settings.create(settings, "sample")
    registry = as_registry(plugins)
    viewing = Viewing(watch, trace)
    observers = [*observers, *viewing.observers]

    # Mistakes in the plugins' options are found before a model is downloaded.
    _methods(registry, specs, scale, process="")
    shape = None if schedule is None else registry.create(schedule, Schedule)
    implied = _implied_plugins(registry, mask_last, prompt, template)
    ordering = None if order is None else registry.create(order, Order)

    if isinstance(model, Model):
        loaded = model
    else:
        loaded = load_model(
            model,
            device=device,
            precision=checked.precision,
            family=family,
            trust_remote_code=trust_remote_code,
            plugins=registry,
        )
    _check_arguments(
        loaded, {**checked.values(), "order": order, "contexts": contexts, "update": update}
    )
    defaults = loaded.defaults(checked_unit(loaded, checked.unit))
    has_context = checked.context is not None or contexts is not None
    tuned = method_options(defaults, has_context)
    specs = [_with_options(spec, tuned) for spec in specs]
    methods = _methods(registry, specs, scale, loaded.process.name)
    if ordering is None and "order" in defaults:
        ordering = registry.create(defaults["order"], Order)

    scorer = run_judge(judge, labels, loaded)
    requests = Requests(loaded, checked, target, targets, contexts, reading, scorer)
    all_plugins = [*methods, *filter(None, [shape]), *implied, *map(as_observer, observers)]
    run = Run(
        loaded,
        checked,
        all_plugins,
        order=ordering,
        update=update,
        has_context=has_context,
        judge=scorer,
        labels_are_the_judges=requests.labels.judge is not None,
        registry=registry,
        trust_remote_code=trust_remote_code,
    )
    check_judge_is_read(run, methods, registry)
    planned = plans(run, requests)

    used = [
        *run.all_plugins,
        *([loaded.origin.family] if hasattr(loaded, "origin") and loaded.family else []),
    ]
    found = {loaded.name: loaded.digest} | record.file_digests(targets, contexts)
    found |= record.plugin_digests(used, registry) | record.revisions(used)
    if loaded.files_digest:
        found[f"the config or the tokenizer of {loaded.name}"] = loaded.files_digest
    if scorer and scorer.arguments:
        found[f"the judge {scorer.name}"] = scorer.digest
    record.check_digests(digests or {}, found)
    # Trust in a repository's code is never recorded: a row from elsewhere must not grant it.
    arguments = {
        "model": loaded.name,
        "family": loaded.family,
        "guidance": [record.recorded_plugin(method, registry) for method in methods],
        "schedule": shape and record.recorded_plugin(shape, registry),
        "mask_last": mask_last,
        **record.recorded_judge(scorer),
        "order": ordering and record.recorded_plugin(ordering, registry),
        "target": record.recorded_target(target),
        "targets": record.recorded_rows(targets, "target"),
        "contexts": record.recorded_rows(contexts, "context"),
        "prompt": prompt,
        "template": template,
        "plugins": registry.files,
        "update": update and record.unrecorded("an update rule of their own", "give it again"),
        **reading.given(),
        **run.settings.values(),
        "batch_size": None,  # it changes no text
        "digests": found,
    }
    about = {
        "format_version": formats.FORMAT_VERSION,
        "guidekit": __version__,
        "weights": loaded.digest,
        "arguments": {name: value for name, value in arguments.items() if value is not None},
    }
    return Samples(run, requests, about, planned, partial(stream, run, settings=about), viewing)


def _methods(
    registry: Registry, specs: list[Spec], scale: float | None, process: str
) -> list[Guidance]:
    """`scale` goes to the first."""
    if scale is not None and not specs:
        raise GuidekitError("a scale needs a guidance method")
    methods: list[Guidance] = []
    for spec in specs:
        overrides = {} if methods or scale is None else {"scale": scale}
        methods.append(registry.create(spec, Guidance, process, **overrides))
    return methods


def _with_options(spec: Spec, by_method: Mapping[str, Mapping[str, Any]]) -> Spec:
    """Fill in the options that suit the model. An instance has all of its own already."""
    if isinstance(spec, Plugin):
        return spec
    given = parse(spec)
    return {**by_method.get(str(given["name"]).casefold(), {}), **given}


def _implied_plugins(
    registry: Registry, mask_last: int | str | None, prompt: str | None, template: str | None
) -> list[Plugin]:
    """The plugins that stand behind flags."""
    implied: list[Plugin] = []
    if mask_last is not None:
        implied.append(registry.create("mask", Schedule, last=str(mask_last)))
    if prompt is not None or template is not None:
        implied.append(registry.create("infill", Guidance, prompt=prompt, template=template))
    return implied


def _check_arguments(model: Model, arguments: Mapping[str, Any]) -> None:
    """Refuse an argument that belongs to another process."""
    for process in (Continuous, Masked):
        for name in process.arguments:
            if arguments[name] is not None and name not in model.process.arguments:
                raise GuidekitError(
                    f"{name} is for the {process.name} process, "
                    f"and {model.name} is a {model.process.name} model"
                )
