"""Score texts against their targets, whichever system wrote them."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from guidekit.data.cells import checked_text
from guidekit.data.columns import Target, text_columns, texts_and_targets
from guidekit.data.formats.json_records import table_of_objects
from guidekit.data.options import ReadOptions
from guidekit.data.sources import Source
from guidekit.data.table import Table
from guidekit.evaluation.given import given_spans
from guidekit.evaluation.inputs import corpus_reading, reference_texts
from guidekit.evaluation.measure import estimate
from guidekit.evaluation.scoring import MOST_ROWS, Scorer, Texts
from guidekit.evaluation.words import without_markers
from guidekit.hooks.sample import Sample
from guidekit.models.judges.base import Judge
from guidekit.models.judges.loading import JudgeSource, Labels, load_judge
from guidekit.plugin.registry import PluginFiles, Registry, Spec
from guidekit.support.errors import GuidekitError, brief
from guidekit.support.files import PathLike
from guidekit.support.sentences import split_sentences

Samples = PathLike | Iterable[Sample | Mapping[str, Any]]
_log = logging.getLogger(__name__)


class _Row(NamedTuple):
    where: str
    text: str
    target: Target | None
    source: Any
    context: str
    settings: Any  # None unless guidekit wrote the row


def evaluate(
    samples: Samples,
    *,
    judge: JudgeSource = "builtin",
    labels: Labels = None,
    corpus: PathLike | None = None,
    metrics: Spec | Iterable[Spec] = (),
    plugins: PluginFiles = (),
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Measure samples, or a file of `text` and `target`. The other options are the reader's.

    The result has `n`, `empty`, `judge`, each measure's value, and their 95% `intervals`.
    """
    reading = ReadOptions.take_all(options, "eval")
    # A bad file is found before any model loads, and a bad model before any sample is drawn.
    if isinstance(samples, str | os.PathLike):
        with Source(samples, reading).open() as table:
            rows = _read(table, reading)
    loaded = load_judge(judge, labels=labels, device=device)
    scorer = Scorer(loaded, metrics, Registry(plugins), device)
    scorer.load_metrics()
    if not isinstance(samples, str | os.PathLike):
        rows = _read(table_of_objects("the list", _records(samples)), reading)

    texts = _unmarked(rows)
    sources = _sources(rows, asked_for=scorer.was_asked_for_sources)
    real = [] if corpus is None else _real(os.fspath(corpus), texts, reading)
    scorer.supply(real, bool(sources))
    scorer.load_metrics()
    contexts = [row.context for row in rows]
    given = [given_spans(text, row.settings) for text, row in zip(texts, rows, strict=True)]
    judged = scorer.judged(Texts(texts, _target_vectors(rows, loaded), sources, contexts, given))
    measures = scorer.measures(judged, "these texts have none; if they do, give --label-column")
    estimates = {name: estimate(measure) for name, measure in measures.items()}
    return {
        "n": len(texts),
        "empty": sum(not text.strip() for text in texts),
        "judge": scorer.judge.name,
        "metrics": [str(metric) for metric in scorer.metrics],
        **{key: found["value"] for key, found in estimates.items()},
        "titles": {key: about["title"] for key, about in scorer.about(estimates).items()},
        "intervals": {key: [found["low"], found["high"]] for key, found in estimates.items()},
    }


def _records(
    samples: Iterable[Sample | Mapping[str, Any]],
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for number, sample in enumerate(samples, 1):
        record = sample.record() if isinstance(sample, Sample) else sample
        if not isinstance(record, Mapping):
            raise GuidekitError(
                f"sample {number}: expected a Sample or a dict, not {brief(record)}"
            )
        yield f"sample {number}", record


def _read(table: Table, reading: ReadOptions) -> list[_Row]:
    has_contexts = "context" not in text_columns(table, reading)
    rows = []
    for where, text, target, record in islice(texts_and_targets(table, reading), MOST_ROWS + 1):
        cell = record.get("context")
        context = checked_text(cell, where) if has_contexts and isinstance(cell, str) else ""
        rows.append(
            _Row(where, text, target, record.get("source"), context, record.get("settings"))
        )
    if not rows:
        raise GuidekitError(f"{table.source} has no rows")
    if len(rows) > MOST_ROWS:
        raise GuidekitError(f"{table.source} is over the limit of {MOST_ROWS:,} rows")
    return rows


def _sources(rows: list[_Row], asked_for: bool) -> list[str]:
    """In other people's files, `source` mostly says where a text is from, so it is not assumed."""
    is_rewritten = all(row.settings is not None and row.source for row in rows)
    if not (asked_for or is_rewritten):
        return []
    sources = [checked_text(row.source, row.where) for row in rows]
    for row, source in zip(rows, sources, strict=True):
        if not source.strip():
            raise GuidekitError(f"{row.where}: the field source is missing")
    return sources


def _real(corpus: str, texts: list[str], reading: ReadOptions) -> list[str]:
    """Real stories if most of the texts have several sentences, and else real sentences."""
    stories = sum(len(split_sentences(text)) > 1 for text in texts)
    unit = "story" if stories > len(texts) / 2 else "sentence"
    only_encoding = ReadOptions(
        encoding=reading.encoding
    )  # the columns that were named are the texts'
    real = reference_texts(corpus, unit, 0, corpus_reading(corpus, only_encoding))
    if not real:
        raise GuidekitError(f"{corpus} has no texts of the unit {unit}")
    return real


def _unmarked(rows: list[_Row]) -> list[str]:
    """guidekit leaves no markers in its own samples, so all that they hold is text."""
    bare = [without_markers(row.text) if row.settings is None else row.text for row in rows]
    if changed := sum(row.text != text for row, text in zip(rows, bare, strict=True)):
        _log.warning("removed a tokenizer's markers, such as padding, from %d texts", changed)
    return bare


def _target_vectors(rows: list[_Row], judge: Judge) -> list[list[float]] | None:
    if rows[0].target is None:
        return None
    return [
        judge.target_vector(row.target, f"{row.where}, for the judge {judge.name}") for row in rows
    ]
