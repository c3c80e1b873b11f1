"""The weights that a denoiser starts from."""

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import normalize

from guidekit.data.corpus import Corpus
from guidekit.models.denoiser import Denoiser
from guidekit.models.pretrained import load_pretrained

_CHUNK = 2**22
_SPREAD = 0.35  # noise that parts tokens which the pretrained model holds nearly equal


@torch.no_grad()
def start_fresh(network: Denoiser, corpus: Corpus, tokenizer: Tokenizer, pretrained: str) -> None:
    """Set the token frequencies, and take the token tables from a pretrained model if named."""
    tokens, size = corpus.train.tokens, len(network.table)
    parts = (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))
    counts = torch.from_numpy(0.1 + np.sum([np.bincount(p, minlength=size) for p in parts], 0))
    network.log_frequency.copy_((counts / counts.sum()).log())
    if network.has_logits:
        network.head.bias.copy_(network.log_frequency)
    if not pretrained:
        return
    components = _principal_components(tokenizer, pretrained, counts.float())
    tables = [network.table, network.head.weight] if network.has_logits else [network.table]
    for table, spread in zip(tables, (_SPREAD, 0.1), strict=False):
        start = spread * normalize(torch.randn_like(table))
        start[:, : components.shape[1]] += normalize(components[:, : table.shape[1]])
        table.copy_(normalize(start) * (table.shape[1] ** 0.5 if table is network.table else 1))


def _principal_components(tokenizer: Tokenizer, name: str, counts: Tensor) -> Tensor:
    """Our tokens in the pretrained model's table, on half-whitened axes, the widest first."""
    model, theirs = load_pretrained(name, "AutoModel", "the source of the embeddings")
    table = model.get_input_embeddings().weight
    texts = [tokenizer.decode([token]) for token in range(len(counts))]
    pieces = theirs(texts, add_special_tokens=False).input_ids
    vectors = normalize(torch.stack([table[ids or [0]].mean(0) for ids in pieces]))
    weights = (counts.sqrt() / counts.sqrt().sum())[:, None]
    centred = vectors - (weights * vectors).sum(0)
    _, spreads, axes = torch.linalg.svd(weights.sqrt() * centred, full_matrices=False)
    return centred @ axes.T / spreads.clamp(min=1e-6).sqrt()


@torch.no_grad()
def start_from(network: Denoiser, labels: list[str], old: Denoiser, old_labels: list[str]) -> None:
    """Take over a trained denoiser. Labels that it knew keep their weights, matched by name."""
    weights, columns = old.state_dict(), network.label_in.weight.clone()
    places = {label.casefold(): place for place, label in enumerate(old_labels)}
    for place, label in enumerate(labels):
        if label.casefold() in places:
            columns[:, place] = old.label_in.weight[:, places[label.casefold()]]
    network.load_state_dict({**weights, "label_in.weight": columns})
