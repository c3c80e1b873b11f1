"""A cell's samples and scores, which are made once and then read from the comparison's folder."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from guidekit.evaluation.cells import CACHE, SAMPLES, means
from guidekit.evaluation.jobs import Job
from guidekit.evaluation.keys import identity
from guidekit.evaluation.measure import Judged, Measure
from guidekit.evaluation.provenance import environment
from guidekit.evaluation.scoring import Scorer, Texts
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError


def sampled(
    folder: Path, name: str, job: Job, advance: Callable[[int], None]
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
    passes = means([record["passes"] for record in records])
    return {f"{network}_passes": passes[network] for network in sorted(passes)}


def scored(folder: Path, texts: Texts, scorer: Scorer) -> tuple[Judged, dict[str, Measure]]:
    judge, metrics = scorer.judge, [str(metric) for metric in scorer.metrics]
    parts = (texts, scorer.real, judge.digest, judge.files_digest, judge.labels, metrics)
    path = folder / CACHE / f"{identity(*parts, plugins=scorer.metrics)}.json"
    if not path.exists():
        judged = scorer.judged(texts)
        measures = {
            name: [measure.totals.tolist(), measure.counts.tolist(), measure.exponential]
            for name, measure in scorer.measures(judged).items()
        }
        formats.write_header(
            path, "scores", {"scores": judged.scores.tolist(), "measures": measures}
        )
    stored = formats.read_header(path, "scores")
    with formats.parsing(path):
        judged = scorer.judged(texts, np.array(stored["scores"]))
        return judged, {name: Measure(*parts) for name, parts in stored["measures"].items()}
