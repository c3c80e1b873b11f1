"""The loss of a denoiser, and the model folder that its training writes."""

import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import embedding

from guidekit.data.corpus import Corpus
from guidekit.diffusion.continuous.noise import alpha_sigma, noised
from guidekit.diffusion.continuous.objectives import end_to_end_loss, token_loss
from guidekit.models.denoiser import Denoiser
from guidekit.models.folder import save_model
from guidekit.models.statistics import summarise
from guidekit.training.card import card
from guidekit.training.config import TrainConfig
from guidekit.training.task import Randomness, Task


class DenoiserTask(Task):
    kind = "model"
    network: Denoiser

    def __init__(
        self, network: Denoiser, tokenizer: Tokenizer, corpus: Corpus, recipe: dict[str, Any]
    ) -> None:
        super().__init__()
        self.network, self.tokenizer, self.corpus, self.recipe = network, tokenizer, corpus, recipe
        self.config = TrainConfig(**recipe["training"])

    def forward(self, tokens: Tensor, labels: Tensor, random: Randomness) -> Tensor:
        network, rows = self.network, len(tokens)
        table = network.embeddings()
        x0 = embedding(tokens, table)
        if not network.has_logits:
            x0 = x0 + alpha_sigma(network.ratio(x0.new_ones(1)))[1] * random.normal(*x0.shape)
        even, focus = random.spread(rows), self.config.focus * self.training
        ratio = network.ratio(even + focus * (math.tau * even).sin() / math.tau)
        x_t = noised(x0, ratio, random.normal(*x0.shape))
        condition = labels * (random.uniform(rows, 1) >= self.config.condition_dropout)
        known = self._known(tokens, random)
        previous = torch.zeros_like(x0)
        if random.host.random() < self.config.self_conditioning:
            with torch.no_grad(), _uncached(tokens.device):
                previous = network.x0(network(x_t, ratio, condition, previous, known), x_t, ratio)
        features = network(x_t, ratio, condition, previous, known)
        if network.has_logits:
            losses = token_loss(network.logits(features, x_t, ratio), tokens)
        else:
            last_alpha = alpha_sigma(network.ratio(x0.new_zeros(1)))[0]
            losses = end_to_end_loss(
                network.x0(features, x_t, ratio), x0, tokens, table, last_alpha
            )
        return losses * (known < 0)

    def _known(self, tokens: Tensor, random: Randomness) -> Tensor:
        """In some rows, give the tokens of a prefix, outside a gap, or at scattered places."""
        rows, length = tokens.shape
        place = (torch.arange(length, device=tokens.device) + 0.5) / length
        chosen, kind, a, b = random.uniform(4, rows, 1)
        outside = (place < a.minimum(b)) | (place > a.maximum(b))
        scattered = random.uniform(rows, length) < a
        given = torch.where(kind < 1 / 3, place < a, torch.where(kind < 2 / 3, outside, scattered))
        return torch.where(given & (chosen < self.config.infill), tokens, -1)

    def fixed(self) -> dict[str, Tensor]:
        frozen = {} if self.network.table.requires_grad else {"table": self.network.table.data}
        return {"log_frequency": self.network.log_frequency, **frozen}

    def export(self, folder: Path, summary: dict[str, Any]) -> None:
        train, labels = self.corpus.train, self.corpus.labels
        statistics = summarise(train.lengths, train.labels, train.units, labels)
        about = card(self, summary, "guidekit sample --model DIR --guidance cfg")
        self_conditioned = self.config.self_conditioning > 0
        save_model(
            folder, self.network, self.tokenizer, labels, statistics, self_conditioned, about
        )


def _uncached(device: torch.device) -> torch.autocast:
    """Autocast would keep the casts of a pass without gradients for the pass that needs them."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
