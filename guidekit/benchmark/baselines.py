"""What guidekit is timed against: the original study's way, and a loop with no hooks."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from guidekit.diffusion.continuous.update import ddim
from guidekit.diffusion.process import Places
from guidekit.hooks import noise
from guidekit.hooks.run import Run
from guidekit.models.continuous.denoiser import Architecture
from guidekit.models.continuous.gaussian import noised, sqrt
from guidekit.models.model import Query
from guidekit.sampling.plan import Plan


class Plain(nn.Module):
    """A stock encoder in eager fp32, with every text padded to the full length."""

    def __init__(self, shape: Architecture, vocabulary: int, labels: int, length: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            shape.width, shape.heads, shape.mlp * shape.width, 0.0, "gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, shape.layers, enable_nested_tensor=False)
        self.table = nn.Embedding(vocabulary, shape.embedding)
        self.positions = nn.Parameter(torch.randn(length, shape.width))
        self.up, self.down = (
            nn.Linear(shape.embedding, shape.width),
            nn.Linear(shape.width, shape.embedding),
        )
        self.condition = nn.Linear(labels + 1, shape.width)
        self.optimiser = torch.optim.AdamW(self.parameters(), 1e-4)

    def forward(self, x_t: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        condition = self.condition(torch.cat([time[:, None], labels], 1))
        return self.down(self.encoder(self.up(x_t) + self.positions + condition[:, None]))

    def train_step(self, tokens: Tensor, labels: Tensor) -> None:
        tokens = nn.functional.pad(tokens, (0, len(self.positions) - tokens.shape[1]))
        x0, time = self.table(tokens), torch.rand(len(tokens), device=tokens.device)
        error = self(noised(x0, sqrt(time), torch.randn_like(x0)), time, labels) - x0
        rounding = cross_entropy((x0 @ self.table.weight.T).flatten(0, 1), tokens.flatten())
        self.optimiser.zero_grad()
        (error.square().mean() + rounding).backward()
        self.optimiser.step()

    @torch.no_grad()
    def sample(self, labels: Tensor, steps: int) -> Tensor:
        """A doubled batch at every step, with x0 clamped to the nearest embedding."""
        table, both = self.table.weight, torch.cat([labels, torch.zeros_like(labels)])
        x = torch.randn(len(labels), len(self.positions), table.shape[1], device=table.device)
        for index in range(steps):
            time = torch.full((len(both),), index / steps, device=table.device)
            c, u = self(x.repeat(2, 1, 1), time, both).chunk(2)
            tokens = torch.cdist(u + 2 * (c - u), table).argmin(-1)
            x = noised(table[tokens], sqrt(time[: len(x)] + 1 / steps), torch.randn_like(x))
        return tokens


@torch.no_grad()
def by_hand(run: Run, plans: list[Plan], scale: float) -> Tensor:
    """What the loop does under `cfg`, with no plugin, hook or check."""
    model, settings = run.model, run.settings
    keys = noise.row_keys(settings.seed, [plan.index for plan in plans], 1, model.device)
    shape = (len(plans[0].tokens), model.embeddings.shape[1])
    targets = torch.tensor([plan.target for plan in plans], device=model.device)
    both = torch.stack([targets, torch.zeros_like(targets)])
    x = noise.normal(keys, noise.key(0, "start"), shape)
    x0 = torch.zeros_like(x)
    index = torch.arange(shape[0], device=model.device).expand(len(plans), -1)
    places = Places(index, index >= 0, list(range(len(plans))))
    for number, (now, after) in enumerate(pairwise(run.levels)):
        query = Query(
            x, now, places, both, [], [x0, x0], temperature=run.temperature, bf16=run.bf16
        )
        c, u = model.predict(query)
        x0 = u.x0 + scale * (c.x0 - u.x0)
        move = ddim(x, c.with_x0(x0), now, after, settings.eta or 0)
        x = move.mean + move.deviation * noise.normal(keys, noise.key(number, "move"), shape)
    return model.nearest(x0)
