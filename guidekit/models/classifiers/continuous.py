"""A classifier of noised embeddings."""

from functools import cached_property

import torch
from torch import Tensor, nn

from guidekit.models.classifiers.base import Classifier
from guidekit.models.continuous.denoiser import Shape
from guidekit.models.continuous.gaussian import alpha_sigma
from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.cost import charge
from guidekit.models.layers.transformer import Transformer
from guidekit.models.level import Level
from guidekit.support.memory import softmax_


class ContinuousClassifier(Classifier):
    """Reads the state, and the words that it may be by their frequencies alone."""

    kind = "classifier"
    shape_class = Shape
    log_frequency: Tensor

    def __init__(self, shape: Shape, model: ContinuousModel, labels: list[str]) -> None:
        super().__init__(shape, model, labels)
        vocabulary, dimensions = model.embeddings.shape
        self.ratio = model.network.ratio
        self.register_buffer("log_frequency", model.network.log_frequency.clone())
        self.words = nn.Parameter(0.3 * torch.randn(vocabulary, shape.width))
        self.guess_in = nn.Linear(dimensions, shape.width, bias=False)
        self.body = Transformer(shape.width, shape.layers, shape.heads, shape.mlp, model.max_length)
        self.head = nn.Linear(shape.width, len(labels))
        self._cost = self.body.cost(self.head)

    def forward(self, x_t: Tensor, progress: Tensor) -> Tensor:
        return self._logits(x_t, self.ratio(progress))

    def log_probabilities(self, x_t: Tensor, level: Level) -> Tensor:
        return self._logits(x_t, x_t.new_full((len(x_t),), level.ratio)).log_softmax(-1)

    def clean_log_probabilities(self, tokens: Tensor) -> Tensor:
        clean = Level.at(self.ratio(torch.ones(1, dtype=torch.float64)).item())
        return self.log_probabilities(clean.alpha * self.embeddings[tokens], clean)

    def _logits(self, x_t: Tensor, ratio: Tensor) -> Tensor:
        length = x_t.shape[1]
        flops = self._cost.of(length) + 2 * length * (self.embeddings.numel() + self.words.numel())
        charge([2 * flops if x_t.requires_grad else flops] * len(x_t))

        guess = softmax_(self._word_logits(x_t, ratio))
        table = self._word_table() if self.words.requires_grad else self._frozen_word_table
        return self.head(self.body(guess @ table, ratio).mean(1))

    def _word_table(self) -> Tensor:
        return self.words + self.guess_in(self.embeddings / self.embeddings.std())

    @cached_property
    def _frozen_word_table(self) -> Tensor:
        return self._word_table()

    def _word_logits(self, x_t: Tensor, ratio: Tensor) -> Tensor:
        """ratio²·(x_t·e/alpha − ‖e‖²/2) + log frequency, for each embedding e, in one product."""
        ratio = ratio[:, None, None].expand(*x_t.shape[:2], 1)
        _, sigma = alpha_sigma(ratio)
        state = torch.cat([ratio / sigma * x_t, ratio**2, torch.ones_like(ratio)], -1)
        half_square = self.embeddings.square().sum(-1) / 2
        table = torch.column_stack([self.embeddings, -half_square, self.log_frequency])
        with torch.autocast(x_t.device.type, enabled=False):
            return state @ table.T
