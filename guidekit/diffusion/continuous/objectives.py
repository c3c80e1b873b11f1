"""Training objectives. Each gives a loss for each token."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from guidekit.diffusion.prediction import closeness


def token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    """Cross-entropy of the clean tokens (Dieleman et al., 2211.15089)."""
    flat = cross_entropy(logits.flatten(0, 1).float(), tokens.flatten(), reduction="none")
    return flat.view_as(tokens)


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
