"""One cell of a comparison: a method at a scale. Its samples and scores are made only once."""

import hashlib
import inspect
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from guidekit.evaluation.measure import Judged, Measure, pooled
from guidekit.evaluation.provenance import environment, weights_digest
from guidekit.evaluation.scoring import Scorer
from guidekit.plugin.base import Plugin
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError
from guidekit.support.labels import as_vector

if TYPE_CHECKING:
    from guidekit.evaluation.jobs import Job

UNCONDITIONAL = "unconditional"
PLAIN = "plain conditioning"
REAL = "real texts"
SAMPLES, CACHE, INPUTS = "samples", "cache", "inputs"
KEY_SIZE = 12


@dataclass
class Cell:
    """`file` holds the samples. Real texts have none, and no cost. Masked models have no drift.

    A row of the comparison joins the cells in `by_seed`. `sources` are the texts that were
    rewritten, if any were. `environment` is that which made the samples, if it was recorded.
    """

    method: str
    scale: float | None
    judged: Judged
    measures: dict[str, Measure]
    file: str | None = None
    cost: dict[str, float] = field(default_factory=dict)
    drift: dict[str, list[float]] = field(default_factory=dict)
    contexts: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    environment: dict[str, str] | None = None
    by_seed: dict[int, "Cell"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.method if self.scale is None else f"{self.method} @ {self.scale:g}"


def joined(by_seed: dict[int, Cell]) -> Cell:
    """The texts of all seeds, one seed after another, with their measures pooled by target."""
    cells = list(by_seed.values())
    first = cells[0]
    texts = [text for cell in cells for text in cell.judged.texts]
    scores = np.concatenate([cell.judged.scores for cell in cells])
    targets = None
    if first.judged.has_targets:
        targets = np.concatenate([cell.judged.targets for cell in cells])
    return Cell(
        first.method,
        first.scale,
        Judged(texts, targets, scores, first.judged.labels),
        {name: pooled([cell.measures[name] for cell in cells]) for name in first.measures},
        first.file,
        cost=_means([cell.cost for cell in cells]),
        drift=_means([cell.drift for cell in cells]),
        contexts=[context for cell in cells for context in cell.contexts],
        sources=[source for cell in cells for source in cell.sources],
        by_seed=by_seed,
    )


def _means(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Each key's mean over the records. Where a record lacks it, it counts as 0."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: np.mean([own.get(key, 0) for own in records], axis=0).tolist() for key in keys}


def identity(*parts: object, plugins: Iterable[Plugin] = ()) -> str:
    """Changes when a part does, or a plugin's code, or the weights that it has loaded."""
    found: list[object] = list(parts)
    for plugin in plugins:
        with suppress(OSError, TypeError):
            found.append(Path(inspect.getfile(type(plugin))).read_bytes())
        found += [weights_digest(value) or 0 for value in vars(plugin).values()]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:KEY_SIZE]


def sampled(
    folder: Path, name: str, job: "Job", advance: Callable[[int], None]
) -> tuple[str, list[dict[str, Any]], dict[str, Any]]:
    """The file of a cell's samples, its rows, and their cost, drift and environment."""
    slug = re.sub(r"[^a-z0-9.+]+", "-", name.lower())[:60].strip("-.")
    file, about = f"{SAMPLES}/{slug}-{job.key}.jsonl", folder / CACHE / f"{job.key}.json"
    if about.exists() and (folder / file).exists():
        advance(job.samples.total)
    else:
        started, records = time.perf_counter(), []
        for sample in job.samples:
            records.append(sample.record())
            advance(1)
        seconds = time.perf_counter() - started - (job.drift.seconds if job.drift else 0)
        cost = {"seconds": seconds / len(records), **_mean_passes(records)}
        drift = job.drift.result() if job.drift else {}
        made_in = environment(job.samples.run.model.device)
        formats.write_header(about, "cell", {"cost": cost, "drift": drift, "environment": made_in})
        files.write_lines(folder / file, map(files.json_line, records))
    rows = [record for _, record in files.read_json_lines(folder / file)]
    if len(rows) != job.samples.total or not all(isinstance(row.get("text"), str) for row in rows):
        raise GuidekitError(f"{folder / file} is damaged; remove it, and it is made again")
    return file, rows, formats.read_header(about, "cell")


def _mean_passes(records: list[dict[str, Any]]) -> dict[str, float]:
    means = _means([record["passes"] for record in records])
    return {f"{network}_passes": means[network] for network in sorted(means)}


def targets_of(
    rows: list[dict[str, Any]], scorer: Scorer, folder: Path
) -> list[list[float]] | None:
    """The rows' targets in the order of the judge's labels, if they have any."""
    if rows[0].get("target") is None:
        return None
    return [
        as_vector(row.get("target"), scorer.judge.labels, str(folder / SAMPLES)) for row in rows
    ]


def scored(
    folder: Path,
    texts: list[str],
    targets: list[list[float]] | None,
    scorer: Scorer,
    sources: Sequence[str] = (),
) -> tuple[Judged, dict[str, Measure]]:
    judge, metrics = scorer.judge, [str(metric) for metric in scorer.metrics]
    others = filter(None, [sources, scorer.real])
    parts = (texts, targets, judge.digest, judge.labels, metrics, *others)
    key = identity(*parts, plugins=scorer.metrics)
    path = folder / CACHE / f"{key}.json"
    if not path.exists():
        judged = scorer.judged(texts, targets, sources)
        measures = {
            name: [measure.totals.tolist(), measure.counts.tolist(), measure.exponential]
            for name, measure in scorer.measures(judged).items()
        }
        formats.write_header(
            path, "scores", {"scores": judged.scores.tolist(), "measures": measures}
        )
    stored = formats.read_header(path, "scores")
    with formats.parsing(path):
        vectors = None if targets is None else np.array(targets)
        judged = Judged(texts, vectors, np.array(stored["scores"]), judge.labels)
        return judged, {name: Measure(*parts) for name, parts in stored["measures"].items()}
