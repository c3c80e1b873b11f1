"""Run guidance methods on the same targets and the same noise, and compare them."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from guidekit.evaluation import cells, drift, provenance
from guidekit.evaluation.inputs import real_texts, reference_texts
from guidekit.evaluation.jobs import Job, Jobs
from guidekit.evaluation.measure import Measure
from guidekit.evaluation.repeat import write_repeat
from guidekit.evaluation.results import summarise
from guidekit.evaluation.scoring import Scorer
from guidekit.evaluation.spec import read_spec
from guidekit.plugin.registry import Registry
from guidekit.report.writing import write_report
from guidekit.sampling.run import Run
from guidekit.support import files
from guidekit.support.errors import GuidekitError
from guidekit.support.terminal import progress

_log = logging.getLogger(__name__)


def compare(
    spec: files.PathLike | None = None, *, output: files.PathLike, **options: Any
) -> dict[str, Any]:
    """Write samples, figures and `report.html` to a folder, and return what `results.json` holds.

    `spec` is a TOML file of options, and those given here win. They are the flags of
    `guidekit compare`. Cells that the folder holds already are not made again.
    """
    wanted, folder = read_spec(spec, options), Path(output)
    shared, registry = wanted.shared, Registry(wanted.plugins)
    _check_folder(folder)
    jobs = Jobs(wanted, registry)
    run, n = jobs.all[0].samples.run, jobs.all[0].samples.total

    real, reference = [], []
    if shared.corpus is not None:
        unit = run.unit or "sentence"
        real = real_texts(shared.corpus, unit, n, shared.seed, wanted.reading)
        reference = reference_texts(shared.corpus, unit, shared.seed, wanted.reading, real)
    judge = wanted.load_judge("score_judge") if shared.score_judge else jobs.judge
    scorer = Scorer(judge, wanted.metrics, registry, shared.device)
    scorer.supply(reference, bool(jobs.sources))
    for job in jobs.all:
        scorer.judge.places(job.samples.run.labels, f"the targets of {job.method.name}")
    scorer.load_metrics()
    if jobs.targets is None and not scorer.measures(scorer.judged(["A trial text."], None)):
        raise scorer.nothing_to_measure()
    notes = _notes(jobs.all, scorer)

    lock = files.locked(folder / cells.CACHE / "lock", folder)
    with lock, progress("Comparing", n * len(jobs.all) * len(wanted.seeds)) as advance:
        jobs.store_inputs(folder)
        made: list[cells.Cell] = []
        for job in jobs.all:
            first = made[0].by_seed[shared.seed] if made else None
            by_seed = {
                seed: _cell(jobs.with_seed(job, seed), folder, scorer, advance, first)
                for seed in wanted.seeds
            }
            made.append(cells.joined(by_seed))
        if real:
            judged, measures = cells.scored(folder, real, None, scorer)
            made.append(cells.Cell(cells.REAL, None, judged, measures))

        settings = {
            **shared.values(),
            "n": n,
            "scored_by": scorer.judge.name,
            "seeds": wanted.seeds,
            "unit": run.unit,
            "weights": run.model.digest,
            "metrics": [str(metric) for metric in scorer.metrics],
            "notes": notes,
        }
        names = dict.fromkeys(name for cell in made for name in cell.measures)
        results = summarise(made, settings, scorer.about(names, **drift.ABOUT))
        results["provenance"] = provenance.describe(wanted, jobs, scorer, registry)
        results["repeat"] = write_repeat(folder, wanted, n, scorer.metrics)
        return results | {"report": str(write_report(folder, results, made))}


def _check_folder(folder: Path) -> None:
    files.check_parent(folder / cells.CACHE)
    if not folder.exists():
        return
    held = {path.name for path in folder.iterdir()}
    has_cells = any((folder / cells.CACHE).glob("?" * cells.KEY_SIZE + ".json"))
    only_begun = (folder / cells.CACHE).is_dir() and held <= {cells.CACHE, cells.INPUTS}
    if held and not (has_cells or only_begun or (folder / cells.CACHE / "lock").exists()):
        raise GuidekitError(f"{folder} is not empty and holds no comparison; choose another folder")


def _notes(jobs: list[Job], scorer: Scorer) -> list[str]:
    self_judged = dict.fromkeys(
        job.method.name for job in jobs if scorer.judge.name in _steering_judges(job.samples.run)
    )
    notes = [
        f"{name} steers by the judge that scores it; give another as --score-judge"
        for name in self_judged
    ]
    for note in notes:
        _log.warning("%s", note)
    return notes


def _steering_judges(run: Run) -> set[str]:
    """A plugin's own judge takes the place of the run's."""
    names = set()
    for plugin in run.plugins:
        if own := plugin.values().get("judge"):
            names.add(own)
        elif run.judge and getattr(plugin, "judge_use", None):
            names.add(run.judge.name)
    return names


def _cell(
    job: Job, folder: Path, scorer: Scorer, advance: Callable[..., None], first: cells.Cell | None
) -> cells.Cell:
    name = job.method.name + ("" if job.scale is None else f" {job.scale:g}")
    file, rows, about = cells.sampled(folder, name, job, partial(advance, note=name))
    if first and job.samples.run.own_target:
        # It is measured as the others are, though it steers toward something else.
        targets = first.judged.targets.tolist() if first.judged.has_targets else None
    else:
        targets = cells.targets_of(rows, scorer, folder)
    sources = [row["source"] for row in rows if "source" in row]
    texts = [row["text"] for row in rows]
    judged, measures = cells.scored(folder, texts, targets, scorer, sources)

    by_step = about["drift"]
    if by_step:
        measures |= {f"drift_{x}": Measure(by_step.pop(f"{x}_by_text")) for x in ("x0", "state")}
    return cells.Cell(
        job.method.name,
        job.scale,
        judged,
        measures,
        file,
        cost=about["cost"],
        drift=by_step,
        contexts=[row.get("context", "") for row in rows],
        sources=sources,
        environment=about.get("environment"),
    )
