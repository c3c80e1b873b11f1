"""`sample`: from a user's arguments to a stream of texts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from guidekit import __version__
from guidekit.data.options import Reading
from guidekit.diffusion.continuous.process import Continuous
from guidekit.diffusion.continuous.update import UpdateRule
from guidekit.diffusion.masked.process import Masked
from guidekit.models.loading import load_model
from guidekit.models.model import Model
from guidekit.plugin.base import Guidance, Order, Plugin, Schedule
from guidekit.plugin.registry import PluginFiles, Registry, Spec, as_registry
from guidekit.sampling import record
from guidekit.sampling.dispatch import as_observer
from guidekit.sampling.plan import plans
from guidekit.sampling.requests import Contexts, Requests, Target, Targets
from guidekit.sampling.run import Run
from guidekit.sampling.settings import Settings
from guidekit.sampling.stream import Sample, stream
from guidekit.support import files, formats
from guidekit.support.distributed import shared_out
from guidekit.support.errors import GuidekitError


@dataclass
class Samples(Iterator[Sample]):
    """Texts in their order, each made when it is asked for. `total` says how many will come."""

    _samples: Iterator[Sample]
    total: int
    settings: dict[str, Any]
    run: Run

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
    order: Spec | None = None,
    targets: Targets | None = None,
    contexts: Contexts | None = None,
    prompt: str | None = None,
    template: str | None = None,
    plugins: PluginFiles | Registry = (),
    observers: Iterable[Guidance | Callable[..., None]] = (),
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
    record.refuse_unrecorded(*specs, schedule, order, family, targets, contexts, update)
    reading = Reading.take(settings, "sample")
    checked = Settings.create(settings, "sample")
    registry = as_registry(plugins)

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
    methods = _methods(registry, specs, scale, loaded.process.name)
    if ordering is None and (default := loaded.defaults(loaded.unit).get("order")):
        ordering = registry.create(default, Order)

    requests = Requests(loaded, checked, target, targets, contexts, reading)
    run = Run(
        loaded,
        checked,
        [*methods, *filter(None, [shape]), *implied, *map(as_observer, observers)],
        order=ordering,
        update=update,
        has_context=bool(requests.contexts),
        registry=registry,
        trust_remote_code=trust_remote_code,
    )
    planned = plans(run, requests)

    origins = {registry.origins.get(type(plugin)) for plugin in run.all_plugins}
    plugin_files = [file for file in registry.files if file in origins]
    found = {loaded.name: loaded.digest} | record.file_digests(targets, contexts, *plugin_files)
    record.check_digests(digests or {}, found)
    # Trust in a repository's code is never recorded: a row from elsewhere must not grant it.
    arguments = {
        "model": loaded.name,
        "family": loaded.family,
        "guidance": [record.recorded_plugin(method, registry) for method in methods],
        "schedule": shape and record.recorded_plugin(shape, registry),
        "mask_last": mask_last,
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
    samples = shared_out(planned, lambda own: stream(run, own, about))
    return Samples(samples, requests.count, about, run)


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
