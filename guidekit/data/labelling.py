"""Label a corpus with a judge, in chunks that survive an interruption."""

import hashlib
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from guidekit.data.options import ReadOptions
from guidekit.data.reading import Row, Rows, Sources, source_list
from guidekit.models.judges.base import Judge
from guidekit.models.judges.loading import JudgeSource, Labels, load_judge
from guidekit.support import files
from guidekit.support.distributed import shared_out, writes
from guidekit.support.errors import GuidekitError
from guidekit.support.terminal import progress

CHUNK_ROWS = 4096


class _Part(NamedTuple):
    """A labelled chunk. `lines` is None if an earlier call wrote them to `path`."""

    path: Path
    rows: int
    lines: str | None


def label(
    inputs: Sources,
    output: files.PathLike,
    *,
    judge: JudgeSource = "builtin",
    labels: Labels = None,
    split_sentences: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> int:
    """Write each text with its label probabilities as JSON Lines, and return the number of rows.

    With `split_sentences`, each story is followed by a row for each of its sentences. A call that
    was interrupted goes on from its finished chunks when it is repeated. `labels` names the
    judge's outputs, and the other options are the reader's.
    """
    reading = ReadOptions.take_all(options, "label")
    output = files.check_output_file(output, source_list(inputs), "judge")
    if not output.name.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson")):
        raise GuidekitError(
            f"{output}: the output is JSON Lines; end its name in .jsonl or .jsonl.gz"
        )
    folder = output.with_name(output.name + ".partial")
    rows = Rows(inputs, reading, labelled=False)
    total = sum(1 for _ in _records(rows, split_sentences))
    scorer = load_judge(judge, labels=labels, device=device, precision=precision)

    def score(chunks: Iterator[list[dict[str, Any]]]) -> Iterator[_Part]:
        for chunk in chunks:
            key = repr((scorer.name, scorer.digest, scorer.files_digest, precision, chunk))
            path = folder / hashlib.sha256(key.encode()).hexdigest()
            lines = None if path.exists() else "".join(_labelled(chunk, scorer))
            yield _Part(path, len(chunk), lines)

    parts = shared_out(_chunks(_records(rows, split_sentences)), score, share=1)
    if writes():
        with files.locked(folder / "lock", output):
            paths = _write_parts(parts, total)
            files.write_lines(output, (path.read_text(encoding="utf-8") for path in paths))
        shutil.rmtree(folder)
    else:
        deque(parts, maxlen=0)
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


def _write_parts(parts: Iterable[_Part], total: int) -> list[Path]:
    """Write each new part as it comes, and return the paths of all."""
    paths = []
    with progress("Labelling", total) as advance:
        for part in parts:
            if part.lines is not None:
                files.write_text(part.path, part.lines)
            paths.append(part.path)
            advance(part.rows)
    return paths


def _labelled(chunk: list[dict[str, Any]], judge: Judge) -> Iterator[str]:
    """Training scales a row's weights to sum to 1, so a text with no label needs its `none`."""
    scores = judge.scores_by_name([record["text"] for record in chunk])
    for record, own in zip(chunk, scores, strict=True):
        labels = {name: round(probability, 5) for name, probability in own.items()}
        yield files.json_line({**record, "labels": labels, "judge": judge.name})
