"""Run guidance methods on the same targets and the same noise, and compare them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from guidekit.evaluation import cells, results
from guidekit.evaluation.drift import Drift
from guidekit.evaluation.inputs import comparison_targets, real_texts
from guidekit.evaluation.measure import Measure
from guidekit.evaluation.scoring import Scorer
from guidekit.evaluation.spec import Method, Spec, read_spec
from guidekit.models.folder import load_model
from guidekit.plugin.base import Guidance
from guidekit.plugin.registry import Registry
from guidekit.sampling.sample import Samples, sample
from guidekit.support import files
from guidekit.support.errors import GuidekitError
from guidekit.support.terminal import progress

_BASELINES = [
    Method(results.UNCONDITIONAL, {"guidance": ["none"]}),
    Method(results.PLAIN, {"guidance": ["cfg"], "scale": 1}),
]
_SETTINGS = ("unit", "steps", "eta", "temperature", "seed", "batch_size")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """A cell whose arguments are checked, and whose texts are not made yet."""

    method: Method
    scale: float | None
    key: str
    samples: Samples
    drift: Drift


def compare(
    spec: files.PathLike | None = None, *, output: files.PathLike, **options: Any
) -> dict[str, Any]:
    """Write samples, figures and `report.html` to a folder, and return what `results.json` holds.

    `spec` is a TOML file of options, and those given here win: `methods`, `scales`, `n`, `model`,
    `targets`, `corpus`, `unit`, `steps`, `eta`, `temperature`, `seed`, `judge`, `metrics`,
    `plugins`, `batch_size` and `device`. Cells that the folder holds already are not made again.
    """
    wanted, folder = read_spec(spec, options), Path(output)
    shared, registry = wanted.shared, Registry(wanted.plugins)
    _check_folder(folder)
    jobs = list(_jobs(wanted, registry))
    run, n = jobs[0].drift.run, jobs[0].samples.total
    real = None if shared.corpus is None else real_texts(shared.corpus, run.unit, n, shared.seed)
    scorer = Scorer(shared.judge, wanted.metrics, registry, shared.device)
    for job in jobs:
        scorer.judge.places(job.drift.run.model.labels, f"the model of {job.method.name}")
    scorer.load_metrics()
    notes = _notes(jobs, scorer)

    made = []
    with (
        files.locked(folder / cells.CACHE / "lock", folder),
        progress("Comparing", n * len(jobs)) as bar,
    ):
        for job in jobs:
            made.append(_cell(job, folder, scorer, bar))
        if real:
            targets = (
                dict(zip(made[0].judged.labels, t, strict=True)) for t in made[0].judged.targets
            )
            rows = [{"text": x, "target": t} for x, t in zip(real, targets, strict=True)]
            judged, measures = cells.scored(folder, rows, scorer)
            untargeted = {k: v for k, v in measures.items() if k not in results.CONTROL}
            made.append(cells.Cell(results.REAL, None, True, judged, untargeted))
        about = {
            **shared.values(),
            "n": n,
            "unit": run.unit,
            "weights": run.model.digest,
            "metrics": [str(metric) for metric in scorer.metrics],
            "notes": notes,
        }
        return results.write_results(folder, made, about)


def _check_folder(folder: Path) -> None:
    files.check_parent(folder / cells.CACHE)
    if folder.exists() and any(folder.iterdir()) and not (folder / cells.CACHE / "lock").exists():
        raise GuidekitError(f"{folder} is not empty and holds no comparison; choose another folder")


def _jobs(wanted: Spec, registry: Registry) -> Iterator[_Job]:
    shared = wanted.shared
    model_named = cache(partial(load_model, device=shared.device))
    common = {k: v for k, v in shared.values().items() if k in _SETTINGS and v is not None}
    # This refuses a wrong unit before any target is drawn for it.
    sample(
        model=model_named(shared.model),
        plugins=registry,
        guidance=(),
        observers=[probe := Drift()],
        **common,
    )
    targets = comparison_targets(shared, probe.run.model, probe.run.unit)
    seen = set()
    for method in [*_BASELINES, *wanted.methods]:
        arguments: dict[str, Any] = {
            "guidance": ["cfg"],
            **common,
            **method.arguments,
            "plugins": registry,
        }
        arguments["model"] = model_named(arguments.get("model", shared.model))
        scalable = "scale" in registry.find_spec(arguments["guidance"][0], Guidance).describe()
        for scale in method.scales if scalable and method.scales else [arguments.get("scale")]:
            drift = Drift()
            arguments["scale"] = scale
            samples = sample(targets=targets, observers=[drift], **arguments)
            used = None if method in _BASELINES else getattr(drift.run.plugins[0], "scale", None)
            key = cells.identity(samples.settings, targets, plugins=drift.run.plugins)
            if (method.name, used) in seen:
                raise GuidekitError(f"the method {method.name} is given twice")
            seen.add((method.name, used))
            yield _Job(method, used, key, samples, drift)


def _notes(jobs: list[_Job], scorer: Scorer) -> list[str]:
    own_judge = {
        job.method.name: None
        for job in jobs
        for plugin in job.drift.run.plugins
        if plugin.values().get("judge") == scorer.judge.name
    }
    notes = [
        f"{name} steers by the judge that scores it; give another --judge" for name in own_judge
    ]
    for note in notes:
        _log.warning("%s", note)
    return notes


def _cell(job: _Job, folder: Path, scorer: Scorer, bar: Any) -> cells.Cell:
    name = job.method.name + ("" if job.scale is None else f" {job.scale:g}")
    file, rows, about = cells.sampled(
        folder, name, job.key, job.samples, job.drift, partial(bar, note=name)
    )
    judged, measures = cells.scored(folder, rows, scorer)
    drift = about["drift"]
    measures |= {f"drift_{what}": Measure(drift.pop(f"{what}_by_text")) for what in ("x0", "state")}
    baseline = job.method in _BASELINES
    return cells.Cell(
        job.method.name, job.scale, baseline, judged, measures, file, about["cost"], drift
    )
