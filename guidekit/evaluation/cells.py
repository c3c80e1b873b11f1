"""One cell of a comparison: a method at a scale. Its samples and scores are made only once."""

import hashlib
import inspect
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from guidekit.evaluation.drift import Drift
from guidekit.evaluation.measure import Judged, Measure
from guidekit.evaluation.scoring import Scorer
from guidekit.models.weights import digest_of
from guidekit.plugin.base import Plugin
from guidekit.sampling.sample import Samples
from guidekit.support import files, formats
from guidekit.support.labels import as_vector

SAMPLES, CACHE = "samples", "cache"


@dataclass
class Cell:
    """`cost` and `drift` are empty for real texts. `file` holds the samples."""

    method: str
    scale: float | None
    baseline: bool
    judged: Judged
    measures: dict[str, Measure]
    file: str | None = None
    cost: dict[str, float] = field(default_factory=dict)
    drift: dict[str, list[float]] = field(default_factory=dict)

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
    return hashlib.sha256(repr(found).encode()).hexdigest()[:12]


def sampled(
    folder: Path,
    name: str,
    key: str,
    samples: Samples,
    drift: Drift,
    advance: Callable[[int], None],
) -> tuple[str, list[dict[str, Any]], dict[str, Any]]:
    """The file of a cell's samples, its rows, and their cost and drift."""
    slug = re.sub(r"[^a-z0-9.+]+", "-", name.lower())[:60].strip("-.")
    file, about = f"{SAMPLES}/{slug}-{key}.jsonl", folder / CACHE / f"{key}.json"
    if about.exists() and (folder / file).exists():
        advance(samples.total)
    else:
        started, records = time.perf_counter(), []
        for sample in samples:
            records.append(sample.record())
            advance(1)
        cost = {"seconds": (time.perf_counter() - started - drift.seconds) / len(records)}
        for network in sorted({network for record in records for network in record["passes"]}):
            cost[f"{network}_passes"] = float(
                np.mean([r["passes"].get(network, 0) for r in records])
            )
        files.write_lines(folder / file, map(files.json_line, records))
        formats.write_header(about, "cell", {"cost": cost, "drift": drift.result()})
    rows = [record for _, record in files.read_json_lines(folder / file)]
    return file, rows, formats.read_header(about, "cell")


def scored(
    folder: Path, rows: list[dict[str, Any]], scorer: Scorer
) -> tuple[Judged, dict[str, Measure]]:
    labels = scorer.judge.labels
    with formats.parsing(folder / SAMPLES):
        texts = [row["text"] for row in rows]
        targets = [as_vector(row["target"], labels, str(folder / SAMPLES)) for row in rows]
    metrics = [str(metric) for metric in scorer.metrics]
    key = identity(texts, targets, scorer.judge.digest, metrics, plugins=scorer.metrics)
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
        judged = Judged(texts, np.array(targets), np.array(stored["scores"]), labels)
        return judged, {name: Measure(*parts) for name, parts in stored["measures"].items()}
