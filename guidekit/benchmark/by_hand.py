"""The sampling loop under `cfg`, with no plugin, hook or check. The texts have no given tokens."""

import math
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from guidekit.diffusion.continuous.update import ddim
from guidekit.diffusion.discrete.drawing import Draw, categorical, group_size
from guidekit.hooks import noise
from guidekit.hooks.run import Run
from guidekit.models.codec import MASK, Context
from guidekit.models.decoder import Decoding, Query
from guidekit.models.prediction import Prediction
from guidekit.sampling.plan import Plan


class Job:
    """A batch of texts of one length, for any loop other than guidekit's own."""

    def __init__(self, run: Run, plans: list[Plan], scale: float) -> None:
        self.run, self.model, self.scale = run, run.model, scale
        self.texts, self.length, device = len(plans), len(plans[0].tokens), run.model.device
        self.keys = noise.row_keys(run.settings.seed, [plan.index for plan in plans], 1, device)
        self.labels = torch.tensor([plan.target for plan in plans], device=device)
        self.shown, self.hidden = (
            [Context(p.context, hide) for p in plans] for hide in (False, True)
        )
        self.decoder = run.model.decoder(Decoding(run.temperature, run.bf16))

    def guided(self, query: partial[Query], places: Tensor) -> Prediction:
        query = partial(query, places=places, counts=[places.shape[1]] * self.texts)
        c, u = self.decoder.predict(
            [query(label=self.labels, contexts=self.shown), query(label=None, contexts=self.hidden)]
        )
        return c.with_x0(u.x0 + self.scale * (c.x0 - u.x0))


@torch.no_grad()
def continuous(job: Job) -> Tensor:
    shape = (job.length, job.model.x0_size)
    x = noise.normal(job.keys, noise.key(0, "start"), shape)
    x0 = torch.zeros_like(x)
    places = torch.arange(job.length, device=x.device).expand(job.texts, -1)
    for step, (now, after) in enumerate(pairwise(job.run.levels)):
        guided = job.guided(partial(Query, state=x, level=now, previous=x0), places)
        move, x0 = ddim(x, guided, now, after, job.run.settings.eta or 0), guided.x0
        x = move.mean + move.deviation * noise.normal(job.keys, noise.key(step, "move"), shape)
    return job.model.nearest(x0)


@torch.no_grad()
def masked(job: Job) -> Tensor:
    """By confidence, one token a step."""
    state = torch.full((job.texts, job.length), MASK, device=job.model.device)
    shape = (2, group_size(job.model.x0_size))
    for step, level in enumerate(job.run.levels[:-1]):
        masks_first = (state == MASK).byte().argsort(dim=-1, descending=True, stable=True)
        places = masks_first[:, : job.length - step]
        x0 = job.guided(partial(Query, state=state, level=level), places).x0
        logits = torch.where(job.model.banned, -math.inf, x0).div_(job.run.temperature)
        gumbel = noise.gumbel(job.keys, noise.key(step, "token"), places, shape)
        draw = Draw(categorical(logits, gumbel), x0)
        best = draw.confidence.argmax(-1, keepdim=True)
        state = state.scatter(1, places.gather(1, best), draw.tokens.gather(1, best))
    return state
