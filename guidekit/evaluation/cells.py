"""One cell of a comparison: a method at a scale. Its samples and scores are made only once."""

import hashlib
import inspect
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from guidekit.evaluation.measure import Judged, Measure
from guidekit.evaluation.scoring import Scorer
from guidekit.models.weights import digest_of
from guidekit.plugin.base import Plugin
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError
from guidekit.support.labels import as_vector

if TYPE_CHECKING:
    from guidekit.evaluation.jobs import Job

UNCONDITIONAL, PLAIN, REAL = "unconditional", "plain conditioning", "real texts"
SAMPLES, CACHE, INPUTS = "samples", "cache", "inputs"
KEY_SIZE = 12


@dataclass
class Cell:
    """`file` holds the samples. Real texts have none, and no cost. Masked models have no drift."""

    method: str
    scale: float | None
    judged: Judged
    measures: dict[str, Measure]
    file: str | None = None
    cost: dict[str, float] = field(default_factory=dict)
    drift: dict[str, list[float]] = field(default_factory=dict)
    contexts: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.method if self.scale is None else f"{self.method} @ {self.scale:g}"


def identity(*parts: object, plugins: Iterable[Plugin] = ()) -> str:
    """Changes when a part does, or a plugin's code, or the weights that it has loaded."""
    found: list[object] = list(parts)
    for plugin in plugins:
        with suppress(OSError, TypeError):
            found.append(Path(inspect.getfile(type(plugin))).read_bytes())
        for value in vars(plugin).values():
            found.append(
                digest_of(value) if isinstance(value, nn.Module) else getattr(value, "digest", 0)
            )
    return hashlib.sha256(repr(found).encode()).hexdigest()[:KEY_SIZE]


def sampled(
    folder: Path, name: str, job: "Job", advance: Callable[[int], None]
) -> tuple[str, list[dict[str, Any]], dict[str, Any]]:
    """The file of a cell's samples, its rows, and their cost and drift."""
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
        formats.write_header(about, "cell", {"cost": cost, "drift": drift})
        files.write_lines(folder / file, map(files.json_line, records))
    rows = [record for _, record in files.read_json_lines(folder / file)]
    if len(rows) != job.samples.total or not all(isinstance(row.get("text"), str) for row in rows):
        raise GuidekitError(f"{folder / file} is damaged; remove it, and it is made again")
    return file, rows, formats.read_header(about, "cell")


def _mean_passes(records: list[dict[str, Any]]) -> dict[str, float]:
    networks = sorted({network for record in records for network in record["passes"]})
    return {
        f"{network}_passes": float(
            np.mean([record["passes"].get(network, 0) for record in records])
        )
        for network in networks
    }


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
    folder: Path, texts: list[str], targets: list[list[float]] | None, scorer: Scorer
) -> tuple[Judged, dict[str, Measure]]:
    judge, metrics = scorer.judge, [str(metric) for metric in scorer.metrics]
    key = identity(texts, targets, judge.digest, judge.labels, metrics, plugins=scorer.metrics)
    path = folder / CACHE / f"{key}.json"
    if not path.exists():
        judged = scorer.judged(texts, targets)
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
