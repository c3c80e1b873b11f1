"""What the masked sampler is timed against: the usual way to write one, and ours with no hooks.

Both run `cfg` by confidence, and open one token a step. The texts have no given tokens.
"""

import math

import torch
from torch import Tensor

from guidekit.diffusion.discrete.drawing import Draw, categorical, group_size
from guidekit.diffusion.process import Places
from guidekit.hooks import noise
from guidekit.hooks.run import Run
from guidekit.models.codec import MASK, Context
from guidekit.models.masked.model import MaskedModel
from guidekit.models.model import Query
from guidekit.sampling.plan import Plan
from guidekit.support.devices import autocast


@torch.no_grad()
def usual(model: MaskedModel, run: Run, plans: list[Plan], scale: float) -> Tensor:
    """A doubled batch, logits at every place, and float64 Gumbel noise for each of them.

    The plans share one context.
    """
    texts, length, mask_id = len(plans), len(plans[0].tokens), model.network.mask_id
    labels, (shown, hidden) = _branches(model, plans)
    state = torch.full((2 * texts, length), MASK, device=model.device)
    tokens, _, starts = model.framer(state, shown + hidden)
    start, width = int(starts[0]), tokens.shape[1]
    text = tokens.view(2, texts, width)[..., start : start + length]
    every_place = torch.ones_like(tokens).nonzero().T

    for _ in range(length):
        with autocast(model.device, run.bf16):
            both = model.network(tokens, None, labels.flatten(0, 1), *every_place)
        c, u = both.view(2, texts, width, -1)
        logits = u + scale * (c - u)
        gumbel = -(-torch.rand_like(logits, dtype=torch.float64).log()).log()
        noisy = logits.double() + run.temperature * gumbel
        drawn = noisy.masked_fill_(model.process.banned, -math.inf).argmax(-1, keepdim=True)
        confidence = logits.softmax(-1).gather(-1, drawn)[:, start : start + length, 0]
        place = confidence.where(text[0] == mask_id, -1).argmax(-1, keepdim=True)
        token = drawn[..., 0].gather(1, start + place)
        text[:] = text[0].scatter(1, place, token)
    return text[0]


@torch.no_grad()
def by_hand(model: MaskedModel, run: Run, plans: list[Plan], scale: float) -> Tensor:
    """What the loop does, with no plugin, hook or check."""
    texts, length, device = len(plans), len(plans[0].tokens), model.device
    keys = noise.row_keys(run.settings.seed, [plan.index for plan in plans], 1, device)
    labels, contexts = _branches(model, plans)
    state = torch.full((texts, length), MASK, device=device)

    for step, level in enumerate(run.levels[:-1]):
        masks_first = (state == MASK).byte().argsort(dim=-1, descending=True, stable=True)
        index = masks_first[:, : length - step]
        places = Places(index, index >= 0, list(range(texts)))
        c, u = model.predict(Query(state, level, places, labels, contexts, [], bf16=run.bf16))
        x0 = c.with_x0(u.x0 + scale * (c.x0 - u.x0)).x0
        logits = torch.where(model.process.banned, -math.inf, x0).div_(run.temperature)
        shape = (2, group_size(model.x0_size))
        gumbel = noise.gumbel(keys, noise.key(step, "token"), index, shape)
        draw = Draw(categorical(logits, gumbel), x0)
        best = draw.confidence.argmax(-1, keepdim=True)
        state = state.scatter(1, index.gather(1, best), draw.tokens.gather(1, best))
    return state


def _branches(model: MaskedModel, plans: list[Plan]) -> tuple[Tensor, list[list[Context]]]:
    """The (2, texts, labels) conditions of c and u, and their contexts."""
    targets = torch.tensor([plan.target for plan in plans], device=model.device)
    contexts = [[Context(plan.context, hidden) for plan in plans] for hidden in (False, True)]
    return torch.stack([targets, torch.zeros_like(targets)]), contexts
