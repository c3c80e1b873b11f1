"""Judges: models that give a finished text its label probabilities."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from guidekit.models.adapter import AdaptedEncoder
from guidekit.models.pretrained import load_pretrained
from guidekit.models.weights import ASSETS, CONFIG, digest_of, load_weights
from guidekit.support.devices import autocast, pick_device, uses_bf16
from guidekit.support.errors import GuidekitError
from guidekit.support.files import PathLike
from guidekit.support.formats import parsing, read_header
from guidekit.support.labels import label_index

MOST_TOKENS = 512
_BATCH_TOKENS = 2048
# This model's outputs follow TweetEval's mapping.txt, and its own id2label does not.
_LABEL_ORDER = {"cardiffnlp/twitter-roberta-base-emotion": ["anger", "joy", "optimism", "sadness"]}


@dataclass
class Judge:
    """Scores texts. `cut` counts those of which it could read only the beginning."""

    name: str
    labels: list[str]
    _network: nn.Module
    _tokenizer: Any
    _device: torch.device
    _bf16: bool
    cut: int = 0

    @cached_property
    def digest(self) -> str:
        return digest_of(self._network)

    def places(self, labels: Iterable[str], where: str) -> list[int]:
        """The column of the scores for each label, matched by name."""
        where = f"{where}, scored by the judge {self.name}"
        return [label_index(name, self.labels, where) for name in labels]

    @torch.no_grad()
    def score(self, texts: Sequence[str]) -> Tensor:
        """(texts, labels) probabilities on the CPU, in the order of `texts`."""
        scores = torch.empty(len(texts), len(self.labels))
        tokens = encode(self._tokenizer, texts) if texts else []
        self.cut += sum(len(row) == token_limit(self._tokenizer) for row in tokens)
        for rows, batch in batches_of_one_length(tokens, _BATCH_TOKENS):
            with autocast(self._device, self._bf16):
                output = self._network(input_ids=batch.to(self._device))
            logits = getattr(output, "logits", output)
            scores[rows] = logits.float().softmax(-1).cpu()
        return scores


def load_judge(
    name: PathLike = "builtin", *, device: str = "auto", precision: str = "auto"
) -> Judge:
    """`builtin`, a folder from `train_judge`, or any Hugging Face sequence classifier."""
    name, place = str(name), pick_device(device)
    bf16 = uses_bf16(place, precision)
    folder = ASSETS / "judge" if name == "builtin" else Path(name)
    if (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes():
        header = read_header(folder / CONFIG, "judge")
        with parsing(folder):
            encoder, tokenizer = load_pretrained(
                header["encoder"], "AutoModel", "the judge's encoder"
            )
            network = AdaptedEncoder(encoder, len(header["labels"]))
            network.load_adapter(load_weights(folder))
        return Judge(name, header["labels"], network.to(place), tokenizer, place, bf16)

    model, tokenizer = load_pretrained(name, "AutoModelForSequenceClassification", "the judge")
    labels = _LABEL_ORDER.get(name) or [label for _, label in sorted(model.config.id2label.items())]
    if len(labels) < 2:
        raise GuidekitError(
            f"{name} cannot be the judge: it has one output, not one for each label"
        )
    if model.config.pad_token_id is None:
        model.config.pad_token_id = -1  # decoders ask for one, though no batch here is padded
    return Judge(name, labels, model.to(place), tokenizer, place, bf16)


def token_limit(tokenizer: Any) -> int:
    return int(min(tokenizer.model_max_length, MOST_TOKENS))


def encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Token ids under a `transformers` tokenizer. An empty text still gets a token."""
    rows = tokenizer(list(texts), truncation=True, max_length=token_limit(tokenizer)).input_ids
    return [row or [tokenizer.eos_token_id] for row in rows]


def batches_of_one_length(
    tokens: Sequence[list[int]], batch_tokens: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Row numbers and their tokens. With no padding, a text's score owes nothing to the others."""
    by_length = defaultdict(list)
    for row, ids in enumerate(tokens):
        by_length[len(ids)].append(row)
    for length, rows in by_length.items():
        size = max(1, batch_tokens // length)
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            yield chosen, torch.tensor([tokens[row] for row in chosen])
