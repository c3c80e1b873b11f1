"""Make a prepared corpus from labelled files."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from guidekit.data.corpus import HEADER, Corpus, load_corpus, write_splits
from guidekit.data.reading import Row, Rows, Sources, open_rows, source_list
from guidekit.data.tokenizer import train_tokenizer
from guidekit.models.loading import load_model
from guidekit.models.statistics import UNITS
from guidekit.plugin.options import Options, option
from guidekit.support import files, formats
from guidekit.support.errors import GuidekitError, listing
from guidekit.support.terminal import progress

MOST_LABELS = 1000
Encode = Callable[[list[str]], list[list[int]]]
_log = logging.getLogger(__name__)


class CorpusOptions(Options):
    vocabulary: int = option(4096, "most tokens in the vocabulary", low=256, high=65_536)
    max_length: int = option(96, "texts of more tokens are dropped", low=1, high=1024)
    validation: float = option(0.02, "share of the stories held out", low=0, high=0.5)


def prepare(
    inputs: Sources,
    output: files.PathLike,
    *,
    model: files.PathLike | None = None,
    **options: float,
) -> Path:
    """Write a tokenizer and memory-mapped tensors to a new folder.

    The options are `vocabulary`, `max_length` and `validation`. With `model`, the tokenizer and
    the length limit are that model's, as its fine-tunes and classifiers need.
    """
    tokenizer = None
    if model is not None:
        if "vocabulary" in options:
            raise GuidekitError("vocabulary cannot be set with model, whose tokenizer is used")
        loaded = load_model(model, device="cpu")
        tokenizer, options = (
            loaded.tokenizer,
            {"max_length": min(loaded.max_length, 1024), **options},
        )
    checked = CorpusOptions.create(options, "prepare")
    return build_corpus(inputs, Path(output), checked, tokenizer).folder


def build_corpus(
    inputs: Sources,
    output: Path,
    options: CorpusOptions,
    tokenizer: Tokenizer | Encode | None = None,
) -> Corpus:
    """Prepare with the given tokenizer, or with one trained on the training part."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise GuidekitError(f"{output} exists and is not an empty folder; choose another")
    files.check_parent(output)
    with open_rows(inputs, labelled=True) as rows:
        labels, total, held_out = _survey(rows, options.validation)
        if tokenizer is None:
            texts = (row.text for row in rows if not held_out(row))
            tokenizer = train_tokenizer(texts, options.vocabulary)
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=output.resolve().parent, prefix=".preparing"
        ) as scratch:
            folder = Path(scratch, "corpus")
            folder.mkdir()
            if isinstance(tokenizer, Tokenizer):
                files.write_text(folder / "tokenizer.json", tokenizer.to_str())
            encoded = _encoded(rows, total, tokenizer, labels, held_out, options.max_length)
            fingerprint = write_splits(folder, encoded)
            header = {"labels": labels, "fingerprint": fingerprint, "sources": digests(inputs)}
            formats.write_header(folder / HEADER, "corpus", header)
            for path in sorted(folder.iterdir(), key=lambda path: path.name == HEADER):
                path.replace(output / path.name)
    corpus = load_corpus(output)
    _log.info(
        "%d training rows, %d validation rows; labels: %s",
        *(len(corpus.train), len(corpus.validation), listing(labels)),
    )
    return corpus


def digests(inputs: Sources) -> list[str]:
    """What identifies the inputs: a hash of each file, or a hub id."""
    found = []
    for source in source_list(inputs):
        if Path(source).is_file():
            with Path(source).open("rb") as file:
                source = hashlib.file_digest(file, "sha256").hexdigest()
        found.append(source)
    return found


def _survey(rows: Rows, share: float) -> tuple[list[str], int, Callable[[Row], bool]]:
    """The label names, the number of rows, and the rule that holds a story out."""
    spellings: dict[str, str] = {}
    total, lowest, highest = 0, 1.0, 0.0
    for row in rows:
        total += 1
        lowest, highest = min(lowest, lot := _lot(row)), max(highest, lot)
        for name in row.labels:
            spellings.setdefault(name.casefold(), name)
        if len(spellings) > MOST_LABELS:
            raise GuidekitError(f"the data has more than the limit of {MOST_LABELS:,} labels")
    if len(spellings) < 2:
        raise GuidekitError(f"the data needs two labels or more, and has {listing(spellings)}")
    # However small the corpus, one story is held out and one is kept.
    bound = max(share, lowest) if share else -1.0
    labels = [spellings[name] for name in sorted(spellings)]
    return labels, total, lambda row: (lot := _lot(row)) <= bound and lot < highest


def _lot(row: Row) -> float:
    """A number in [0, 1) that all the rows of a story share."""
    return int.from_bytes(hashlib.blake2b(row.story.encode(), digest_size=6).digest()) / 2**48


def _encoded(
    rows: Rows,
    total: int,
    tokenizer: Tokenizer | Encode,
    labels: list[str],
    held_out: Callable[[Row], bool],
    max_length: int,
) -> Iterator[tuple[str, list[int], list[float], int]]:
    places = {name.casefold(): place for place, name in enumerate(labels)}
    remaining, long, training = iter(rows), 0, 0
    with progress("Tokenising", total) as advance:
        while chunk := list(islice(remaining, 1000)):
            texts = [row.text for row in chunk]
            if isinstance(tokenizer, Tokenizer):
                encoded = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
            else:
                encoded = tokenizer(texts)
            for row, tokens in zip(chunk, encoded, strict=True):
                if len(tokens) > max_length:
                    long += 1
                    continue
                vector = [0.0] * len(labels)
                for name, probability in row.labels.items():
                    vector[places[name.casefold()]] += probability
                split = "validation" if held_out(row) else "train"
                training += split == "train"
                yield split, tokens, vector, UNITS.index(row.unit)
            advance(len(chunk))
    if not training:
        raise GuidekitError(f"no training text is within max_length, {max_length} tokens; raise it")
    if long:
        _log.warning("dropped %d rows of more than %d tokens (max_length)", long, max_length)
