"""The training objective of block diffusion (Arriola et al., 2503.09573).

A row is the clean text, followed by a noised copy at the same positions. A noised block sees itself
and the clean blocks before it, so one pass trains every block as the sampler will meet it.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from guidekit.diffusion.process import LossOptions, dropped_labels
from guidekit.diffusion.randomness import Randomness
from guidekit.models.codec import MASK
from guidekit.models.hub.block_adapter import BlockAdapterModel
from guidekit.support.devices import send
from guidekit.support.memory import from_host

_SHIFTED_BLOCKS = 0.3  # of the batches; a context or a prompt moves the edges of the blocks
_MASKS_AT_THE_END = 0.6  # of the blocks, as when they are written from the left
_AFTER_A_MASK = 0.4  # the weight of a mask that follows one, which few steps open


def block_loss(
    model: BlockAdapterModel,
    tokens: Tensor,
    labels: Tensor,
    random: Randomness,
    config: LossOptions,
) -> Tensor:
    """Each row's mean loss at its masks, once for each of its tokens."""
    block, head, rng = model.shape.block, model.codec.preamble, random.host
    edge = len(head) + (int(rng.integers(block)) if rng.random() < _SHIFTED_BLOCKS else 0)

    # End tokens fill the last block, and there is at least one.
    ends = block - (len(head) + tokens.shape[1] - edge) % block
    preamble = send([list(head)] * len(tokens), tokens.device)
    clean = pad(torch.cat([preamble, tokens], 1), (0, ends), value=min(model.end_tokens))

    masked = _random_masks(len(clean), clean.shape[1], block, rng)
    masked[:, : len(head)] = False
    label, unit = labels.tensor_split([len(model.labels)], -1)
    condition = torch.cat([dropped_labels(label, config.condition_dropout, random), unit], -1)
    losses, weights = losses_by_position(model, clean, masked, condition)

    by_row = (losses * weights).sum(1) / weights.sum(1).clamp(min=1e-6)
    return by_row[:, None].expand_as(tokens)


def losses_by_position(
    model: BlockAdapterModel, clean: Tensor, masked: np.ndarray, condition: Tensor
) -> tuple[Tensor, Tensor]:
    """The losses of (rows, width) lines that end with a block, and their weights."""
    block, start, device = model.shape.block, len(model.codec.preamble), clean.device
    width = clean.shape[1]
    positions = np.arange(width)
    blocks = (positions - width) // block
    begins_a_block = (positions - width) % block == 0

    # The last block needs no clean copy, and the preamble's no noised one.
    in_clean, in_noised = positions[: width - block], positions[blocks >= blocks[start]]
    noised = clean.masked_fill(from_host(masked, device), MASK)
    tokens = torch.cat([clean[:, : len(in_clean)], noised[:, in_noised[0] :]], 1)
    at = np.concatenate([in_clean, in_noised])
    sees = _training_mask(blocks[at], is_noised=np.arange(len(at)) >= len(in_clean))

    # A block's first token is read from the clean block before it, so it needs no mask.
    after_a_mask = np.roll(masked, 1, axis=1) & ~begins_a_block
    scored = masked | (begins_a_block & (positions >= start))
    weights = scored * np.where(after_a_mask, _AFTER_A_MASK, 1)
    columns = np.where(begins_a_block, positions, len(in_clean) + positions - in_noised[0])
    rows, places = scored.nonzero()
    rows_there, places_there = from_host(rows, device), from_host(places, device)

    logits = model.network(
        tokens,
        from_host(sees, device).expand(len(clean), 1, -1, -1),
        condition,
        rows_there,
        from_host(columns[places], device),
        positions=from_host(at, device).expand_as(tokens),
    )

    # To its left, a place sees the clean blocks, and what is open of its own.
    hidden = (positions >= places[:, None]) | (masked[rows] & (blocks == blocks[places, None]))
    before = clean[rows_there].masked_fill(from_host(hidden, device), MASK)[:, start:]
    label, unit = condition[rows_there].tensor_split([len(model.labels)], -1)
    logits = logits.float() + model.votes_after(before, label, unit)

    found = cross_entropy(logits, clean[rows_there, places_there], reduction="none")
    losses = found.new_zeros(clean.shape).index_put((rows_there, places_there), found)
    return losses, from_host(weights, device).to(losses)


def _training_mask(blocks: np.ndarray, is_noised: np.ndarray) -> np.ndarray:
    """(tokens, tokens): a token sees its own copy of its block, and the clean ones before it."""
    same_block = (blocks[:, None] == blocks) & (is_noised[:, None] == is_noised)
    return same_block | ((blocks[:, None] > blocks) & ~is_noised)


def _random_masks(rows: int, width: int, block: int, rng: np.random.Generator) -> np.ndarray:
    """Each block has from one mask to all. The blocks end with the row."""
    shape = (rows, -(-width // block), block)
    turns = rng.permuted(np.broadcast_to(np.arange(block), shape), axis=-1)
    turns[rng.random(shape[:2]) < _MASKS_AT_THE_END] = np.arange(block)[::-1]
    counts = rng.integers(1, block + 1, (*shape[:2], 1))
    return (turns < counts).reshape(rows, -1)[:, -width:].copy()
