"""The folder of a trained thing: config.json, model.safetensors, README.md and any tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from guidekit.models.storage.weights import CARD, CONFIG, save_weights
from guidekit.support import files, formats

TOKENIZER = "tokenizer.json"


def save_folder(
    folder: Path,
    kind: str,
    header: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    card: str,
    tokenizer: Tokenizer | None = None,
) -> None:
    save_weights(folder, weights)
    if tokenizer is not None:
        files.write_text(folder / TOKENIZER, tokenizer.to_str())
    files.write_text(folder / CARD, card)
    formats.write_header(folder / CONFIG, kind, header)


def read_tokenizer(folder: Path) -> Tokenizer:
    with formats.parsing(folder / TOKENIZER):
        return Tokenizer.from_str((folder / TOKENIZER).read_text(encoding="utf-8-sig"))


def read_labels(header: Mapping[str, Any]) -> list[str]:
    return [label.strip() for label in header["labels"]]
