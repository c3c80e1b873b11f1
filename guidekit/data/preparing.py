"""Make a prepared corpus from labelled files."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from guidekit.data.corpus import HEADER, Corpus, load_corpus, write_splits
from guidekit.data.counts import LabelCounts
from guidekit.data.options import MOST_LABELS, ReadOptions
from guidekit.data.reading import Row, Rows, Sources, source_list
from guidekit.data.tokenizer import train_tokenizer
from guidekit.models.loading import load_model
from guidekit.models.statistics import UNITS
from guidekit.plugin.options import Options, option
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.labels import label_key
from guidekit.support.terminal import progress

MOST_TOKENS = 1024
Encode = Callable[[list[str]], list[list[int]]]
_CHUNK_ROWS = 1000
_AFTER_CONTEXT = "after context"  # a unit of its own, which the statistics of lengths leave out
_log = logging.getLogger(__name__)


class CorpusOptions(Options):
    vocabulary: int = option(4096, "most tokens in the vocabulary", low=256, high=65_536)
    max_length: int = option(96, "texts of more tokens are dropped", low=1, high=MOST_TOKENS)
    validation: float = option(0.02, "share of the stories held out", low=0, high=0.5)
    context: float = option(
        0.0, "share of sentences that come once more, after the one before them", low=0, high=1
    )


def prepare(
    inputs: Sources,
    output: files.PathLike,
    *,
    model: files.PathLike | None = None,
    **options: Any,
) -> Path:
    """Write a tokenizer and memory-mapped tensors to a new folder.

    The options are `vocabulary`, `max_length`, `validation`, `context`, and the reader's. With
    `model`, the tokenizer and the length limit are that model's, as its fine-tunes and
    classifiers need.
    """
    reading = ReadOptions.take(options, "prepare")
    tokenizer = None
    if model is not None:
        if "vocabulary" in options:
            raise GuidekitError("vocabulary cannot be set with model, whose tokenizer is used")
        loaded = load_model(model, device="cpu")
        tokenizer = loaded.tokenizer
        options.setdefault("max_length", min(loaded.max_length, MOST_TOKENS))
    checked = CorpusOptions.create(options, "prepare")
    return build_corpus(inputs, Path(output), checked, tokenizer, reading).folder


def build_corpus(
    inputs: Sources,
    output: Path,
    options: CorpusOptions,
    tokenizer: Tokenizer | Encode | None = None,
    reading: ReadOptions | None = None,
) -> Corpus:
    """Prepare with the given tokenizer, or with one trained on the training part."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise GuidekitError(f"{output} exists and is not an empty folder; choose another")
    files.check_parent(output)
    rows = Rows(inputs, reading, labelled=True)
    survey = _survey(rows, options.validation)
    if tokenizer is None:
        texts = (row.text for row in rows if not survey.holds_out(row))
        tokenizer = train_tokenizer(texts, options.vocabulary)

    parent = output.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with (
        files.writing(output),
        tempfile.TemporaryDirectory(dir=parent, prefix=".preparing") as scratch,
    ):
        folder = Path(scratch)
        if isinstance(tokenizer, Tokenizer):
            files.write_text(folder / "tokenizer.json", tokenizer.to_str())
        fingerprint = write_splits(folder, _encoded(rows, survey, tokenizer, options))
        sources = digests(inputs, reading)
        header = {"labels": survey.labels, "fingerprint": fingerprint, "sources": sources}
        formats.write_header(folder / HEADER, "corpus", header)
        output.mkdir(exist_ok=True)
        for path in sorted(folder.iterdir(), key=lambda path: path.name == HEADER):
            path.replace(output / path.name)
    corpus = load_corpus(output)
    _log.info("%d training rows, %d validation rows", len(corpus.train), len(corpus.validation))
    return corpus


def digests(inputs: Sources, reading: ReadOptions | None = None) -> list[str]:
    """What identifies the inputs: a hash of each file or its hub id, and how they were read."""
    found = []
    for source in source_list(inputs):
        path = Path(source).expanduser()
        if path.is_file():
            with path.open("rb") as file:
                source = hashlib.file_digest(file, "sha256").hexdigest()
        found.append(source)
    if reading and reading.given():
        found.append(json.dumps(reading.given()))
    return found


@dataclass(frozen=True)
class _Survey:
    """What a first pass learns. Stories are held out by their draws, up to `highest_held_out`."""

    labels: list[str]
    rows: int
    highest_held_out: float
    highest_draw: float

    def holds_out(self, row: Row) -> bool:
        draw = _story_draw(row)
        return draw <= self.highest_held_out and draw < self.highest_draw


def _survey(rows: Rows, validation: float) -> _Survey:
    spellings: dict[str, str] = {}
    total, lowest, highest = 0, 1.0, 0.0
    for row in rows:
        total += 1
        draw = _story_draw(row)
        lowest, highest = min(lowest, draw), max(highest, draw)
        for name in row.labels:
            spellings.setdefault(label_key(name), name)
        if len(spellings) > MOST_LABELS:
            raise GuidekitError(f"the data has more than the limit of {MOST_LABELS:,} labels")
    labels = [spellings[key] for key in sorted(spellings)]
    if len(labels) < 2:
        raise GuidekitError(f"the data needs two labels or more, and has {listing(labels)}")
    # However small the corpus, one story is held out and one is kept.
    highest_held_out = max(validation, lowest) if validation else -1.0
    return _Survey(labels, total, highest_held_out, highest)


def _story_draw(row: Row) -> float:
    """A uniform number in [0, 1) that all the rows of a story share."""
    return _draw(row.story)


def _draw(text: str) -> float:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _with_contexts(rows: Iterable[Row], share: float) -> Iterator[Row]:
    """The rows, and a share of the sentences once more, after the sentence before them.

    Such a row has the labels of its last sentence, as a text that is sampled after a context has.
    """
    earlier = None
    for row in rows:
        yield row
        if earlier and earlier.story == row.story and earlier.unit == row.unit == "sentence":
            joined = f"{earlier.text} {row.text}"
            if _draw(joined) < share:
                yield replace(row, text=joined, unit=_AFTER_CONTEXT)
        earlier = row


def _encoded(
    rows: Rows, survey: _Survey, tokenizer: Tokenizer | Encode, options: CorpusOptions
) -> Iterator[tuple[str, list[int], list[float], int]]:
    """The split, tokens, label vector and unit of each row that is short enough."""
    places = {label_key(name): place for place, name in enumerate(survey.labels)}
    kept, dropped = LabelCounts(survey.labels), LabelCounts()
    too_long = training = 0
    max_length = options.max_length
    for row, tokens in _tokenised(_with_contexts(rows, options.context), survey.rows, tokenizer):
        if len(tokens) > max_length:
            too_long += 1
            dropped.add(row.labels)
            continue
        kept.add(row.labels)
        vector = [0.0] * len(places)
        for name, probability in row.labels.items():
            vector[places[label_key(name)]] += probability
        split = "validation" if survey.holds_out(row) else "train"
        training += split == "train"
        yield split, tokens, vector, (*UNITS, _AFTER_CONTEXT).index(row.unit)

    if lost := [name for name in survey.labels if dropped[name] and not kept[name]]:
        raise GuidekitError(
            f"no text labelled {listing(map(brief, lost))} is within max_length, "
            f"{max_length} tokens; raise it, or shorten the texts"
        )
    if not training:
        raise GuidekitError(f"no training text is within max_length, {max_length} tokens; raise it")
    if too_long:
        _log.warning("dropped %d rows of more than %d tokens (max_length)", too_long, max_length)
    _log.info("rows by label: %s", kept)


def _tokenised(
    rows: Iterable[Row], total: int, tokenizer: Tokenizer | Encode
) -> Iterator[tuple[Row, list[int]]]:
    remaining = iter(rows)
    with progress("Tokenising", total) as advance:
        while chunk := list(islice(remaining, _CHUNK_ROWS)):
            texts = [row.text for row in chunk]
            if isinstance(tokenizer, Tokenizer):
                encoded = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
            else:
                encoded = tokenizer(texts)
            yield from zip(chunk, encoded, strict=True)
            advance(sum(row.unit != _AFTER_CONTEXT for row in chunk))
