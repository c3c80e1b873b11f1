"""A causal language model, which measures fluency."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from guidekit.models.cost import Cost
from guidekit.models.scorers.windows import batches, charge_for, sliding_windows
from guidekit.models.storage.pretrained import (
    folder_digest,
    load_pretrained,
    scorer_digest,
    token_limit,
)
from guidekit.support.devices import pick_device
from guidekit.support.errors import GuidekitError
from guidekit.support.files import PathLike

Span = tuple[int, int]  # of characters: the first, and the one after the last
_BATCH_TOKENS = 512
_MOST_TOKENS = 2048  # in one window, whose logits take a vocabulary's worth of memory each


class LanguageModel:
    def __init__(self, network: Any, tokenizer: Any, device: torch.device) -> None:
        self._network, self._tokenizer, self._device = network.to(device), tokenizer, device
        self._limit = token_limit(network, tokenizer, _MOST_TOKENS)
        marks = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        self._start = [mark for mark in marks if mark is not None][:1]
        self._cost = Cost.of_scorer(network, network.get_output_embeddings())
        self._files_digest = folder_digest(tokenizer)

    @cached_property
    def digest(self) -> str:
        """Tells this model's scores from any other's."""
        settings = (self._limit, self._start, self._files_digest)
        return scorer_digest(self._network, self._tokenizer, *settings)

    @torch.no_grad()
    def surprise(
        self,
        texts: Sequence[str],
        contexts: Sequence[str] = (),
        given: Sequence[Sequence[Span]] = (),
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each text's negative log-likelihood, and the number of tokens that it covers.

        A text follows the model's start token and its context. Those are read and not counted, as
        are the tokens within its `given` spans. With nothing before it, the first token is not
        counted either.
        """
        encoded = list(map(self._encode, texts, contexts or repeat(""), given or repeat(())))
        windows = [
            window
            for text, (ids, _) in enumerate(encoded)
            for window in sliding_windows(text, ids, self._limit)
        ]
        charge_for(windows, len(texts), self._cost)
        totals, counts = np.zeros(len(texts)), np.zeros(len(texts), int)
        for chosen, inputs in batches(windows, _BATCH_TOKENS):
            losses = self._losses(inputs["input_ids"].to(self._device)).cpu()
            for window, own in zip(chosen, losses, strict=True):
                counted = encoded[window.text][1][window.first : window.first + window.scored]
                totals[window.text] += own[-window.scored :][counted].sum().item()
                counts[window.text] += sum(counted)
        return totals, counts

    def _encode(
        self, text: str, context: str, given: Iterable[Span]
    ) -> tuple[list[int], list[bool]]:
        """The tokens of the whole passage, and whether each counts."""
        needs_space = context[-1:].strip() and text[:1].strip()
        before = context + " " if needs_space else context
        written = np.arange(len(before + text)) >= len(before)
        for start, end in given:
            written[len(before) + start : len(before) + end] = False

        found = self._tokenizer(
            before + text,
            add_special_tokens=False,
            return_offsets_mapping=self._tokenizer.is_fast,
            verbose=False,
        )
        if written.all():
            counted = [True] * len(found.input_ids)
        elif self._tokenizer.is_fast:
            # Some tokenizers give a token of spaces an empty span, at its end.
            spans = found.offset_mapping
            counted = [bool(written[max(0, min(a, b - 1)) : b].any()) for a, b in spans]
        else:
            raise GuidekitError(
                "its tokenizer cannot tell a text's tokens from those of a context or of given "
                "words; give a language model that has a tokenizer.json"
            )
        return self._start + found.input_ids, [False] * len(self._start) + counted

    def _losses(self, ids: Tensor) -> Tensor:
        """(rows, length - 1): the loss of each token after the first."""
        logits = self._network(input_ids=ids[:, :-1], use_cache=False).logits
        losses = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        return losses.view(len(ids), -1)


def load_language_model(name: PathLike, *, device: str = "auto") -> LanguageModel:
    """Any Hugging Face causal language model, from a folder or the hub."""
    place = pick_device(device)
    network, tokenizer = load_pretrained(str(name), "AutoModelForCausalLM", "the language model")
    if _is_half_of_a_translator(network.config) or _looks_ahead(network):
        raise GuidekitError(
            f"{name} cannot be the language model: it is not causal, so it gives no perplexity; "
            "give one that predicts the next token, such as openai-community/gpt2"
        )
    return LanguageModel(network, tokenizer, place)


def _is_half_of_a_translator(config: Any) -> bool:
    """`transformers` loads the decoder of BART and its kin alone, without the encoder it needs."""
    saved_as = config.architectures or []
    return hasattr(config, "encoder_layers") and not all("CausalLM" in name for name in saved_as)


@torch.no_grad()
def _looks_ahead(network: Any) -> bool:
    """Whether later tokens change the first prediction. A config does not always say."""
    last = network.get_input_embeddings().weight.shape[0] - 1
    first, second = last // 2, last // 2 + 1
    rows = ([first, first, first], [first, second, second])
    one, other = (
        network(input_ids=torch.tensor([row]), use_cache=False).logits[0, 0] for row in rows
    )
    return bool((one - other).abs().max() > 1e-5 * one.abs().max())
