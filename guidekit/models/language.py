"""A causal language model, which measures fluency."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from guidekit.models.judge import batches_of_one_length, token_limit
from guidekit.models.pretrained import load_pretrained
from guidekit.support.devices import pick_device

_BATCH_TOKENS = 512


class LanguageModel:
    def __init__(self, network: Any, tokenizer: Any, device: torch.device) -> None:
        self._network, self._tokenizer, self._device = network.to(device), tokenizer, device

    @torch.no_grad()
    def surprise(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each text's negative log-likelihood, and its number of tokens, of which 511 are read.

        A text follows the model's start token, so that its first token is scored too.
        """
        tokenizer = self._tokenizer
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        encoded = tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids
        tokens = [[start, *ids][: token_limit(tokenizer)] for ids in encoded]
        totals = np.zeros(len(texts))
        for rows, batch in batches_of_one_length(tokens, _BATCH_TOKENS):
            if batch.shape[1] > 1:
                batch = batch.to(self._device)
                logits = self._network(input_ids=batch[:, :-1], use_cache=False).logits
                losses = cross_entropy(
                    logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="none"
                )
                totals[rows] = losses.view(len(rows), -1).sum(1).cpu().numpy()
        return totals, np.array([len(ids) - 1 for ids in tokens])


def load_language_model(name: str, *, device: str = "auto") -> LanguageModel:
    """Any Hugging Face causal language model, from a folder or the hub."""
    place = pick_device(device)
    return LanguageModel(
        *load_pretrained(name, "AutoModelForCausalLM", "the language model"), place
    )
