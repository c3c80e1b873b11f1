"""Label a corpus with a judge, in chunks that survive an interruption."""

import hashlib
import logging
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from guidekit.data.reading import Row, Sources, open_rows, source_list
from guidekit.models.judge import Judge, load_judge
from guidekit.support import files
from guidekit.support.distributed import shared_out, writes
from guidekit.support.errors import GuidekitError
from guidekit.support.terminal import progress

CHUNK_ROWS = 4096
_log = logging.getLogger(__name__)


def label(
    inputs: Sources,
    output: files.PathLike,
    *,
    judge: files.PathLike = "builtin",
    split_sentences: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> int:
    """Write each text with its label probabilities as JSON Lines, and return the number of rows.

    With `split_sentences`, each story is followed by a row for each of its sentences. A call that
    was interrupted goes on from its finished chunks when it is repeated.
    """
    output = files.check_output_file(output, source_list(inputs), "judge")
    if not output.name.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson")):
        raise GuidekitError(
            f"{output}: the output is JSON Lines; end its name in .jsonl or .jsonl.gz"
        )
    parts = output.with_name(output.name + ".partial")
    with open_rows(inputs, labelled=False) as rows:
        total = sum(1 for _ in _records(rows, split_sentences))
        scorer = load_judge(judge, device=device, precision=precision)

        def score(own: Iterator[list[dict[str, Any]]]) -> Iterator[tuple[Path, int, str | None]]:
            for chunk in own:
                key = repr((scorer.name, scorer.digest, precision, chunk))
                part = parts / hashlib.sha256(key.encode()).hexdigest()
                yield part, len(chunk), None if part.exists() else "".join(_labelled(chunk, scorer))

        scored = shared_out(_chunks(_records(rows, split_sentences)), score, share=1)
        if writes():
            with files.locked(parts / "lock", output):
                files.write_lines(output, _joined(_kept(scored, total)))
            shutil.rmtree(parts)
        else:
            deque(scored, maxlen=0)
    if scorer.cut:
        _log.warning("%d texts are longer than the judge reads; it scored their start", scorer.cut)
    return total


def _records(rows: Iterable[Row], split_sentences: bool) -> Iterator[dict[str, Any]]:
    for row in rows:
        yield {"text": row.text, "unit": row.unit, "story": row.story}
        if split_sentences and row.unit == "story" and len(row.sentences) > 1:
            for sentence in row.sentences:
                yield {"text": sentence, "unit": "sentence", "story": row.story}


def _chunks(records: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    while chunk := list(islice(records, CHUNK_ROWS)):
        yield chunk


def _kept(scored: Iterable[tuple[Path, int, str | None]], total: int) -> list[Path]:
    """Write each new chunk as it comes."""
    parts = []
    with progress("Labelling", total) as advance:
        for part, rows, text in scored:
            if text is not None:
                files.write_text(part, text)
            parts.append(part)
            advance(rows)
    return parts


def _labelled(chunk: list[dict[str, Any]], judge: Judge) -> Iterator[str]:
    scores = judge.score([record["text"] for record in chunk]).tolist()
    for record, vector in zip(chunk, scores, strict=True):
        labels = {name: round(p, 5) for name, p in zip(judge.labels, vector, strict=True)}
        yield files.json_line({**record, "labels": labels, "judge": judge.name})


def _joined(parts: list[Path]) -> Iterator[str]:
    return (part.read_text(encoding="utf-8") for part in parts)
