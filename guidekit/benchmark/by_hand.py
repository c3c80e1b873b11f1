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


class ByHand:
    def __init__(self, run: Run, plans: list[Plan], scale: float) -> None:
        self.run, self.model, self.scale = run, run.model, scale
        self.texts, self.length, device = len(plans), len(plans[0].tokens), run.model.device
        self.keys = noise.row_keys(run.settings.seed, [plan.index for plan in plans], 1, device)
        self.labels = torch.tensor([plan.target for plan in plans], device=device)
        self.shown, self.hidden = (
            [Context(p.context, hide) for p in plans] for hide in (False, True)
        )
        self.decoder = run.model.decoder(Decoding(run.temperature, run.bf16))

    @torch.no_grad()
    def continuous(self) -> Tensor:
        shape = (self.length, self.model.x0_size)
        x = noise.normal(self.keys, noise.key(0, "start"), shape)
        x0 = torch.zeros_like(x)
        places = torch.arange(self.length, device=x.device).expand(self.texts, -1)
        for step, (now, after) in enumerate(pairwise(self.run.levels)):
            guided = self._guided(partial(Query, state=x, level=now, previous=x0), places)
            move, x0 = ddim(x, guided, now, after, self.run.settings.eta or 0), guided.x0
            x = move.mean + move.deviation * noise.normal(self.keys, noise.key(step, "move"), shape)
        return self.model.nearest(x0)

    @torch.no_grad()
    def masked(self) -> Tensor:
        """By confidence, one token a step."""
        state = torch.full((self.texts, self.length), MASK, device=self.model.device)
        shape = (2, group_size(self.model.x0_size))
        for step, level in enumerate(self.run.levels[:-1]):
            masks_first = (state == MASK).byte().argsort(dim=-1, descending=True, stable=True)
            places = masks_first[:, : self.length - step]
            x0 = self._guided(partial(Query, state=state, level=level), places).x0
            logits = torch.where(self.model.banned, -math.inf, x0).div_(self.run.temperature)
            gumbel = noise.gumbel(self.keys, noise.key(step, "token"), places, shape)
            draw = Draw(categorical(logits, gumbel), x0)
            best = draw.confidence.argmax(-1, keepdim=True)
            state = state.scatter(1, places.gather(1, best), draw.tokens.gather(1, best))
        return state

    def _guided(self, query: partial[Query], places: Tensor) -> Prediction:
        query = partial(query, places=places, counts=[places.shape[1]] * self.texts)
        c, u = self.decoder.predict(
            [query(label=self.labels, contexts=self.shown), query(label=None, contexts=self.hidden)]
        )
        return c.with_x0(u.x0 + self.scale * (c.x0 - u.x0))
