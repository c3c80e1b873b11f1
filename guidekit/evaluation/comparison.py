"""Run guidance methods on the same targets and the same noise, and compare them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from guidekit.evaluation import cache, cells, drift, provenance
from guidekit.evaluation.given import given_spans
from guidekit.evaluation.inputs import corpus_reading, real_texts, reference_texts
from guidekit.evaluation.jobs import Job, Jobs
from guidekit.evaluation.keys import KEY_SIZE
from guidekit.evaluation.measure import Measure
from guidekit.evaluation.repeat import earlier_methods, write_repeat
from guidekit.evaluation.results import summarise
from guidekit.evaluation.scoring import Scorer, Texts
from guidekit.evaluation.spec import Spec
from guidekit.hooks.run import Run
from guidekit.models.judges.base import Judge
from guidekit.plugin.registry import Registry
from guidekit.support import files
from guidekit.support.errors import GuidekitError
from guidekit.support.terminal import progress

_NO_TARGETS = "the model has no labels to draw them from; give --targets"
_log = logging.getLogger(__name__)


@contextmanager
def comparison(wanted: Spec, folder: Path) -> Iterator[tuple[dict[str, Any], list[cells.Cell]]]:
    """Make the cells that the folder lacks. It stays locked while the results are in hand."""
    shared, registry = wanted.shared, Registry(wanted.plugins)
    _check_folder(folder)
    jobs = Jobs(wanted, registry, earlier_methods(folder, wanted))
    run, n = jobs.all[0].samples.run, jobs.all[0].samples.total

    real, reference = [], []
    if shared.corpus is not None:
        unit = run.unit or "sentence"
        reading = corpus_reading(shared.corpus, wanted.reading)
        real = real_texts(shared.corpus, unit, n, shared.seed, reading)
        reference = reference_texts(shared.corpus, unit, shared.seed, reading, real)
    judge = wanted.load_judge("score_judge") if shared.score_judge else jobs.judge
    scorer = Scorer(judge, wanted.metrics, registry, shared.device)
    scorer.supply(reference, bool(jobs.sources))
    for job in jobs.all:
        judge.check_knows(job.samples.run.labels, f"the targets of {job.method.name}")
    scorer.load_metrics()
    if jobs.targets is None:
        scorer.measures(scorer.judged(Texts(["A trial text."])), _NO_TARGETS)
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
            judged, measures = cache.scored(folder, Texts(real), scorer)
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
        results["repeat"] = write_repeat(folder, wanted, jobs.methods, n, scorer.metrics)
        yield results, made


def _check_folder(folder: Path) -> None:
    files.check_parent(folder / cells.CACHE)
    if not folder.exists():
        return
    held = {path.name for path in folder.iterdir()}
    has_cells = any((folder / cells.CACHE).glob("?" * KEY_SIZE + ".json"))
    only_begun = (folder / cells.CACHE).is_dir() and held <= {cells.CACHE, cells.INPUTS}
    if held and not (has_cells or only_begun or (folder / cells.CACHE / "lock").exists()):
        raise GuidekitError(f"{folder} is not empty and holds no comparison; choose another folder")


def _notes(jobs: list[Job], scorer: Scorer) -> list[str]:
    self_judged = dict.fromkeys(
        job.method.name
        for job in jobs
        if any(judge.source == scorer.judge.source for judge in _steering_judges(job.samples.run))
    )
    notes = [
        f"{name} steers by the judge that scores it; give another as --score-judge"
        for name in self_judged
    ]
    for note in notes:
        _log.warning("%s", note)
    return notes


def _steering_judges(run: Run) -> Iterator[Judge]:
    """A judge that a plugin holds takes the place of the run's."""
    for plugin in run.plugins:
        if own := [value for value in vars(plugin).values() if isinstance(value, Judge)]:
            yield from own
        elif run.judge and getattr(plugin, "judge_use", None):
            yield run.judge


def _cell(
    job: Job, folder: Path, scorer: Scorer, advance: Callable[..., None], first: cells.Cell | None
) -> cells.Cell:
    name = job.method.name + ("" if job.scale is None else f" {job.scale:g}")
    file, rows, about = cache.sampled(folder, name, job, partial(advance, note=name))
    if first and job.samples.run.own_target:
        # It is measured as the others are, though it steers toward something else.
        targets = first.judged.targets.tolist() if first.judged.has_targets else None
    else:
        targets = _targets(rows, scorer.judge, f"the targets of {job.method.name}")
    sources = [row["source"] for row in rows if "source" in row]
    texts = [row["text"] for row in rows]
    contexts = [row.get("context", "") for row in rows]
    given = [given_spans(row["text"], row.get("settings")) for row in rows]
    judged, measures = cache.scored(folder, Texts(texts, targets, sources, contexts, given), scorer)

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
        contexts=contexts,
        sources=sources,
        environment=about.get("environment"),
    )


def _targets(rows: list[dict[str, Any]], judge: Judge, where: str) -> list[list[float]] | None:
    """The rows' targets in the order of the judge's labels, if they have any."""
    if rows[0].get("target") is None:
        return None
    return [judge.target_vector(row.get("target"), where) for row in rows]
