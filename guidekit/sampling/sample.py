"""`sample`: from a user's arguments to a stream of texts."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

from guidekit import __version__
from guidekit.diffusion.continuous.update import UpdateRule, ddim
from guidekit.models.folder import load_model
from guidekit.models.model import Model
from guidekit.plugin.base import Guidance, Plugin, Schedule
from guidekit.plugin.registry import PluginFiles, Registry, Spec
from guidekit.sampling.plan import Target, Targets, plans
from guidekit.sampling.run import Run
from guidekit.sampling.settings import Settings
from guidekit.sampling.stream import Sample, stream
from guidekit.support import files, formats
from guidekit.support.distributed import shared_out
from guidekit.support.errors import GuidekitError


class Samples(Iterator[Sample]):
    """Texts in their order, each made when it is asked for. `total` says how many will come."""

    def __init__(self, samples: Iterator[Sample], total: int, settings: dict[str, Any]) -> None:
        self._samples, self.total, self.settings = samples, total, settings

    def __next__(self) -> Sample:
        return next(self._samples)


def sample(
    target: Target | None = None,
    *,
    model: files.PathLike | Model = "builtin",
    guidance: Spec | Iterable[Spec] = "cfg",
    scale: float | None = None,
    schedule: Spec | None = None,
    mask_last: int | str | None = None,
    targets: Targets | None = None,
    prompt: str | None = None,
    template: str | None = None,
    plugins: PluginFiles | Registry = (),
    observers: Iterable[Guidance] = (),
    device: str = "auto",
    update: UpdateRule = ddim,
    **settings: Any,
) -> Samples:
    """Generate texts for one target, for a list or file of targets, or for each label in turn.

    The arguments are the flags of `guidekit sample`. `settings` are `n`, `unit`, `length`, `steps`,
    `eta`, `temperature`, `seed`, `batch_size`, `precision` and `compile`. `guidance=()` is plain
    conditioning. `observers` are plugins that only watch, and are not recorded with the settings.
    Every argument is checked before this returns.
    """
    checked = Settings.create(settings, "sample")
    registry = plugins if isinstance(plugins, Registry) else Registry(plugins)
    specs = files.as_list(guidance)
    if scale is not None and not specs:
        raise GuidekitError("a scale needs a guidance method")
    first = {} if scale is None else {"scale": scale}
    methods = [registry.create(s, Guidance, **({} if i else first)) for i, s in enumerate(specs)]
    shape = None if schedule is None else registry.create(schedule, Schedule)
    chosen: list[Plugin] = [*methods, *([shape] if shape else [])]
    if mask_last is not None:
        chosen.append(registry.create("mask", Schedule, last=str(mask_last)))
    if prompt is not None or template is not None:
        chosen.append(registry.create("infill", Guidance, prompt=prompt, template=template))

    loaded = model if isinstance(model, Model) else load_model(model, device=device)
    run = Run(loaded, checked, [*chosen, *observers], update)
    total, planned = plans(run, target, targets)
    arguments = {
        "model": loaded.name,
        "guidance": [_recorded(method) for method in methods],
        "schedule": shape and _recorded(shape),
        "mask_last": mask_last,
        "target": target,
        "targets": str(targets) if isinstance(targets, str | PathLike) else None,
        "prompt": prompt,
        "template": template,
        "plugins": registry.files,
        **checked.values(),
        "temperature": run.temperature,
        "batch_size": None,  # it changes no text
    }
    record = {
        "format_version": formats.FORMAT_VERSION,
        "guidekit": __version__,
        "weights": loaded.digest,
        "arguments": {name: value for name, value in arguments.items() if value is not None},
    }
    return Samples(shared_out(planned, lambda own: stream(run, own, record)), total, record)


def _recorded(plugin: Plugin) -> dict[str, Any]:
    return {"name": plugin.name, **plugin.values()}
