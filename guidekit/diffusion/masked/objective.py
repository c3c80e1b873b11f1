"""The training objective of the masked process."""

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from guidekit.diffusion.process import LossOptions, dropped_labels
from guidekit.diffusion.randomness import Randomness
from guidekit.models.codec import MASK
from guidekit.models.masked.model import MaskedModel
from guidekit.support.memory import from_host


def unmasking_loss(
    model: MaskedModel, tokens: Tensor, labels: Tensor, random: Randomness, config: LossOptions
) -> Tensor:
    """Cross-entropy at the masks, weighted so that its mean bounds a token's negative likelihood.

    A row with n masks, for n uniform from 1 to its length, weighs each by length/n. That is the
    usual 1/t bound without its variance in n (Ou et al., 2406.03736). In training, `focus` moves
    the weights toward the plain mean over masks, which favours rows with many.
    """
    training = model.network.training
    length = tokens.shape[1]
    masked = _random_masks(len(tokens), length, config.infill if training else 0, random.host)
    weights = _row_weights(masked, config.focus if training else 0)

    # The masks were drawn on the host, so finding them does not wait for the device.
    rows, places = (from_host(index, tokens.device) for index in masked.nonzero())
    state = tokens.index_put((rows, places), tokens.new_full((), MASK))
    condition = dropped_labels(labels, config.condition_dropout, random)
    logits = model.logits(state, condition, rows, places)
    at_masks = cross_entropy(logits, tokens[rows, places], reduction="none")
    losses = at_masks.new_zeros(tokens.shape).index_put((rows, places), at_masks)
    return losses * from_host(weights, tokens.device).to(losses)


def _row_weights(masked: np.ndarray, focus: float) -> np.ndarray:
    length = masked.shape[1]
    bound = length / masked.sum(1)[:, None]
    plain = 2 * length / (length + 1)
    return (1 - focus) * bound + focus * plain


def _random_masks(
    rows: int, length: int, prefix_share: float, rng: np.random.Generator
) -> np.ndarray:
    """Counts lie evenly over the batch. Some rows have their masks at the end, as prompts do."""
    even = (rng.random() + np.arange(rows) / rows) % 1
    counts = 1 + (even * length).astype(int)
    turns = rng.permuted(np.tile(np.arange(length), (rows, 1)), axis=1)
    turns[rng.random(rows) < prefix_share] = np.arange(length)[::-1]
    return turns < counts[:, None]
