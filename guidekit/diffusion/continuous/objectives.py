"""Training objectives of the continuous process. Each gives a loss for each token."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy, embedding

from guidekit.diffusion.process import LossOptions, dropped_labels
from guidekit.diffusion.randomness import Randomness
from guidekit.models.continuous.denoiser import Denoiser
from guidekit.models.continuous.gaussian import alpha_sigma, noised
from guidekit.models.prediction import closeness
from guidekit.support.memory import is_eager_on_cpu, softmax_


def denoising_loss(
    network: Denoiser, tokens: Tensor, labels: Tensor, random: Randomness, config: LossOptions
) -> Tensor:
    """Noise each row to a level of its own, and score the network's guess of the clean text."""
    table = network.embeddings()
    x0 = embedding(tokens, table)
    if not network.has_logits:  # Diffusion-LM's x0 is the embedding plus a little noise
        _, least_sigma = alpha_sigma(network.ratio(x0.new_ones(1)))
        x0 = x0 + least_sigma * random.normal(*x0.shape)

    even = random.spread(len(tokens))
    focus = config.focus if network.training else 0
    ratio = network.ratio(even + focus * (math.tau * even).sin() / math.tau)
    x_t = noised(x0, ratio, random.normal(*x0.shape))
    condition = dropped_labels(labels, config.condition_dropout, random)
    known = _given_tokens(tokens, config.infill, random)

    read, previous = network.read(x_t, ratio), torch.zeros_like(x0)
    if random.host.random() < config.self_conditioning:
        with torch.no_grad(), _uncached_autocast(tokens.device):
            first = network(x_t, ratio, condition, previous, known, read=read)
            previous = network.x0(first, x_t, ratio)

    features = network(x_t, ratio, condition, previous, known, read=read)
    if network.has_logits:
        losses = token_loss(network.logits(features, x_t, ratio), tokens)
    else:
        last_alpha, _ = alpha_sigma(network.ratio(x0.new_zeros(1)))
        losses = end_to_end_loss(network.x0(features, x_t, ratio), x0, tokens, table, last_alpha)
    return losses * (known < 0)


def token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    """Cross-entropy of the clean tokens (Dieleman et al., 2211.15089). It may overwrite logits."""
    if is_eager_on_cpu(logits):
        return _CrossEntropyInPlace.apply(logits.float(), tokens[..., None])[..., 0]
    flat = cross_entropy(logits.flatten(0, 1).float(), tokens.flatten(), reduction="none")
    return flat.view_as(tokens)


class _CrossEntropyInPlace(torch.autograd.Function):
    """One vocabulary-sized tensor holds the logits, then the probabilities, then the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        # A token's own probability may round to 0, so it is measured from the likeliest token's.
        behind_best = logits.amax(-1, keepdim=True) - logits.gather(-1, tokens)
        probabilities = softmax_(logits.detach())
        ctx.save_for_backward(probabilities, tokens)
        return behind_best - probabilities.amax(-1, keepdim=True).log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        probabilities, tokens = ctx.saved_tensors
        return probabilities.mul_(gradient).scatter_add_(-1, tokens, -gradient), None


def end_to_end_loss(
    predicted: Tensor, x0: Tensor, tokens: Tensor, embeddings: Tensor, last_alpha: Tensor
) -> Tensor:
    """Diffusion-LM's squared error, rounding and prior terms (Li et al., 2205.14217).

    Rounding is by distance, as the sampler decodes.
    """
    error = (predicted - x0).square().mean(-1)
    rounding = token_loss(closeness(x0, embeddings), tokens)
    prior = (last_alpha * x0).square().mean(-1)
    return error + rounding + prior


def _given_tokens(tokens: Tensor, share: float, random: Randomness) -> Tensor:
    """In a share of the rows, give the tokens of a prefix, outside a gap, or scattered about."""
    rows, length = tokens.shape
    place = (torch.arange(length, device=tokens.device) + 0.5) / length
    chosen, kind, a, b = random.uniform(4, rows, 1)
    prefix = place < a
    outside = (place < a.minimum(b)) | (place > a.maximum(b))
    scattered = random.uniform(rows, length) < a
    given = torch.where(kind < 1 / 3, prefix, torch.where(kind < 2 / 3, outside, scattered))
    return torch.where(given & (chosen < share), tokens, -1)


def _uncached_autocast(device: torch.device) -> torch.autocast:
    """Autocast would keep the casts of a pass without gradients for the pass that needs them."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
