"""A cell's samples and scores, which are made once and then read from the comparison's folder."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from guidekit.evaluation.cells import CACHE, SAMPLES
from guidekit.evaluation.given import given_spans
from guidekit.evaluation.jobs import Job
from guidekit.evaluation.keys import identity
from guidekit.evaluation.measure import Judged, Measure
from guidekit.evaluation.provenance import environment
from guidekit.evaluation.scoring import Scorer, Texts
from guidekit.support import files, formats, resuming
from guidekit.support.errors import GuidekitError


def samples_file(name: str, key: str) -> str:
    slug = re.sub(r"[^a-z0-9.+]+", "-", name.lower())[:60].strip("-.")
    return f"{SAMPLES}/{slug}-{key}.jsonl"


def sampled(folder: Path, job: Job) -> tuple[str, Texts, dict[str, Any]]:
    """The file of a job's samples, its texts, and their cost, drift and environment."""
    header, total = folder / CACHE / f"{job.key}.json", job.samples.total
    made = (path.name for path in folder.glob(f"{SAMPLES}/*-{job.key}.jsonl"))
    file = next((f"{SAMPLES}/{name}" for name in made), samples_file(job.name, job.key))
    if not (header.exists() and (folder / file).exists()):
        (folder / SAMPLES).mkdir(exist_ok=True)
        resuming.write_rows(
            folder / file,
            lambda done: _rows_after(done, job, header),
            key=job.key,
            total=total,
            title=job.name,
        )

    damaged = GuidekitError(f"{folder / file} is damaged; remove it, and it is made again")
    spent = Counter[str]()

    def records() -> Iterator[dict[str, Any]]:
        for _, record in files.read_json_lines(folder / file):
            if not isinstance(record.get("text"), str) or "flops" not in record:
                raise damaged
            spent.update({f"{network}_passes": n for network, n in record["passes"].items()})
            spent["flops"] += record["flops"]
            yield record

    texts = texts_of(records(), f"the targets of {job.row.method.name}")
    if len(texts.texts) != total:
        raise damaged
    about = formats.read_header(header, "cell")
    about["cost"] |= {name: spent[name] / total for name in sorted(spent)}
    return file, texts, about


def _rows_after(done: int, job: Job, header: Path) -> Iterator[dict[str, Any]]:
    """The rows that are still to make. The cell's header is written after the last."""
    # Drift is not in the rows, so it needs all the texts in one run.
    first = 0 if job.drift else min(done, job.samples.total - 1)
    job.samples.skip(first)
    started = time.perf_counter()
    yield from (sample.record() for sample in job.samples if sample.index >= done)

    seconds = time.perf_counter() - started - (job.drift.seconds if job.drift else 0)
    about = {
        "cost": {"seconds": seconds / (job.samples.total - first)},
        "drift": job.drift.result() if job.drift else {},
        "environment": environment(job.samples.run.model.device),
    }
    formats.write_header(header, "cell", about)


def texts_of(records: Iterable[Mapping[str, Any]], where: str) -> Texts:
    """What is measured of some rows. Each row is dropped once it is read."""
    fields = (
        (
            record["text"],
            record.get("target"),
            record.get("source"),
            record.get("context", ""),
            given_spans(record["text"], record),
            record.get("input", {}),
        )
        for record in records
    )
    texts, targets, sources, contexts, given, inputs = list(zip(*fields, strict=True)) or [()] * 6
    return Texts(
        list(texts),
        targets if any(targets) else None,
        sources if any(sources) else (),
        contexts,
        given,
        inputs,
        locations=[where] * len(texts),
    )


def mean_flops(folder: Path, job: Job) -> float:
    """Of a trial, whose texts are not kept."""
    path = folder / CACHE / f"{identity(job.key, 'trial')}.json"
    if not path.exists():
        formats.write_header(path, "trial", {"flops": fmean(own.flops for own in job.samples)})
    with formats.parsing(path):
        return float(formats.read_header(path, "trial")["flops"])


def scored(folder: Path, texts: Texts, scorer: Scorer) -> tuple[Judged, dict[str, Measure]]:
    """The texts as a report shows them, and their measures."""
    path = _scores_file(folder, texts, scorer)
    if not path.exists():
        judged = scorer.judged(texts)
        measures = {
            name: [measure.totals.tolist(), measure.counts.tolist(), measure.exponential]
            for name, measure in scorer.measures(judged).items()
        }
        found = {
            "scores": judged.scores.tolist() if scorer.judge.loaded else [],
            "measures": measures,
        }
        path = _scores_file(folder, texts, scorer)  # a metric may have loaded the judge
        formats.write_header(path, "scores", found)

    stored = formats.read_header(path, "scores")
    with formats.parsing(path):
        measured = {name: Measure(*parts) for name, parts in stored["measures"].items()}
        if not (judge := scorer.judge.loaded):
            return Judged(texts.texts, None, np.zeros((len(texts.texts), 0)), []), measured
        targets = None if texts.targets is None else scorer.target_vectors(texts)
        scores = np.array(stored["scores"])
        return Judged(texts.texts, targets, scores, judge.labels, kind=judge.kind), measured


def _scores_file(folder: Path, texts: Texts, scorer: Scorer) -> Path:
    """It changes once a metric has asked for the judge."""
    judge, metrics = scorer.judge.loaded, [str(metric) for metric in scorer.metrics]
    judged_by = judge and (judge.digest, judge.files_digest, judge.labels)
    key = identity(texts, scorer.real, judged_by, metrics, plugins=scorer.metrics)
    return folder / CACHE / f"{key}.json"
