"""Score texts against their targets, whichever system wrote them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from guidekit.data.reading import clean_text
from guidekit.evaluation.measure import estimate
from guidekit.evaluation.scoring import MOST_ROWS, Scorer
from guidekit.plugin.registry import PluginFiles, Registry, Spec
from guidekit.sampling.stream import Sample
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.files import PathLike, read_json_lines
from guidekit.support.labels import target_vector

Texts = PathLike | Iterable[Sample | Mapping[str, Any]]


def evaluate(
    samples: Texts,
    *,
    judge: PathLike = "builtin",
    metrics: Spec | Iterable[Spec] = (),
    plugins: PluginFiles = (),
    device: str = "auto",
) -> dict[str, Any]:
    """Measure samples, or a JSON Lines file of `text` and `target`.

    The result has `n`, `empty`, `judge`, each measure's value, and their 95% `intervals`.
    """
    if isinstance(samples, str | os.PathLike):
        rows = _checked(read_json_lines(samples), str(samples))
    # Models that cannot be had are found before a stream of samples is drawn.
    scorer = Scorer(judge, metrics, Registry(plugins), device)
    scorer.load_metrics()
    if not isinstance(samples, str | os.PathLike):
        records = (s.record() if isinstance(s, Sample) else s for s in samples)
        rows = _checked(
            ((f"sample {i}", record) for i, record in enumerate(records, 1)), "the list"
        )
    labels, name = scorer.judge.labels, scorer.judge.name
    targets = [target_vector(t, labels, f"{where}, for the judge {name}") for where, _, t in rows]
    texts = [text for _, text, _ in rows]
    estimates = {k: estimate(m) for k, m in scorer.measures(scorer.judged(texts, targets)).items()}
    return {
        "n": len(texts),
        "empty": texts.count(""),
        "judge": name,
        "metrics": [str(metric) for metric in scorer.metrics],
        **{key: found["value"] for key, found in estimates.items()},
        "titles": {key: about["title"] for key, about in scorer.about(estimates).items()},
        "intervals": {key: [found["low"], found["high"]] for key, found in estimates.items()},
    }


def _checked(
    records: Iterator[tuple[str, Mapping[str, Any]]], source: str
) -> list[tuple[str, str, Any]]:
    rows = []
    for where, record in islice(records, MOST_ROWS + 1):
        if missing := [field for field in ("text", "target") if record.get(field) is None]:
            raise GuidekitError(f"{where}: the field {brief(missing[0])} is missing")
        rows.append((where, clean_text(record["text"], where), record["target"]))
    if not rows:
        raise GuidekitError(f"{source} has no rows")
    if len(rows) > MOST_ROWS:
        raise GuidekitError(f"{source} is over the limit of {MOST_ROWS:,} rows")
    return rows
