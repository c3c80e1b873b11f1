"""A sentence encoder, which places texts of like meaning near each other."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from guidekit.models.cost import Cost
from guidekit.models.scorers.windows import batches, charge_for, even_windows
from guidekit.models.storage.pretrained import (
    folder_digest,
    load_pretrained,
    scorer_digest,
    token_limit,
)
from guidekit.support.devices import pick_device
from guidekit.support.files import PathLike

_BATCH_TOKENS = 2048
_MOST_TOKENS = 256  # in one window; sentence encoders are trained on short texts


class TextEncoder:
    def __init__(self, network: Any, tokenizer: Any, device: torch.device) -> None:
        self._network, self._tokenizer, self._device = network.to(device), tokenizer, device
        self._limit = token_limit(network, tokenizer, _MOST_TOKENS)
        self._cost = Cost.of_scorer(network)

    @cached_property
    def digest(self) -> str:
        """Tells this encoder's vectors from any other's."""
        return scorer_digest(
            self._network, self._tokenizer, self._limit, folder_digest(self._tokenizer)
        )

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, dimensions): the mean of each text's outputs, at unit length."""
        totals = torch.zeros(len(texts), self._network.config.hidden_size)
        windows = even_windows(self._tokenizer, texts, self._limit)
        charge_for(windows, len(texts), self._cost)
        for chosen, inputs in batches(windows, _BATCH_TOKENS):
            outputs = self._network(input_ids=inputs["input_ids"].to(self._device))
            rows = torch.tensor([window.text for window in chosen])
            totals.index_add_(0, rows, outputs.last_hidden_state.sum(1).cpu())
        return normalize(totals).double().numpy()


def load_text_encoder(name: PathLike, *, device: str = "auto") -> TextEncoder:
    """A Hugging Face encoder that was trained for mean pooling, from a folder or the hub."""
    place = pick_device(device)
    network, tokenizer = load_pretrained(str(name), "AutoModel", "the sentence encoder")
    network.pooler = None  # it is not read, and random weights in it would change the digest
    return TextEncoder(network, tokenizer, place)
