"""A classifier of partly masked texts."""

from functools import cached_property

import torch
from torch import Tensor, nn

from guidekit.models.classifiers.base import Classifier
from guidekit.models.codec import MASK
from guidekit.models.cost import charge, products
from guidekit.models.level import Level
from guidekit.models.model import Model
from guidekit.plugin.options import Options, option


class BagShape(Options):
    width: int = option(96, "hidden size of the network that scores a token", low=8, high=4096)


class MaskedClassifier(Classifier):
    """Each visible token adds a vote to each label's logit.

    Guidance takes the first-order effect of putting a token in a mask's place. Logits that are a
    sum over tokens make that a good estimate, at the price that they cannot see word order.
    """

    kind = "masked classifier"
    shape_class = BagShape

    def __init__(self, shape: BagShape, model: Model, labels: list[str]) -> None:
        super().__init__(shape, model, labels)
        dimensions = model.embeddings.shape[1]
        self.votes = nn.Sequential(
            nn.LayerNorm(dimensions),
            nn.Linear(dimensions, shape.width),
            nn.GELU(),
            nn.Linear(shape.width, len(labels)),
        )
        self.prior = nn.Parameter(torch.zeros(len(labels)))

    def forward(self, x_t: Tensor, progress: Tensor | None = None) -> Tensor:
        charge([products([self.votes]) * x_t.shape[1]] * len(x_t))
        votes = self.votes(self.embeddings[x_t.clamp(min=0)].float())
        visible = (x_t != MASK)[..., None]
        return self.prior + (votes * visible).sum(1) / x_t.shape[1] ** 0.5

    def log_probabilities(self, x_t: Tensor, level: Level) -> Tensor:
        return self(x_t).log_softmax(-1)

    def clean_log_probabilities(self, tokens: Tensor) -> Tensor:
        return self(tokens).log_softmax(-1)

    def token_effects(self, x_t: Tensor, target: Tensor, places: Tensor) -> Tensor:
        """(rows, places, vocabulary): how much a token there raises Σ target·log p(label | x_t).

        It is the gradient at the one-hot state, less the mask's own entry, which is 0. A straight
        line can promise more than a perfect fit would give, so it is cut off there.
        """
        log_p = self(x_t).log_softmax(-1)
        charge([2 * self._all_votes.numel()] * len(x_t))
        gradient = (target - log_p.exp()) @ self._all_votes.T / x_t.shape[1] ** 0.5
        room = (torch.xlogy(target, target) - target * log_p).sum(-1, keepdim=True)
        return torch.minimum(gradient, room)[:, None].expand(-1, places.shape[1], -1)

    @cached_property
    def _all_votes(self) -> Tensor:
        """(vocabulary, labels), once the weights no longer change."""
        return torch.cat([self.votes(part.float()) for part in self.embeddings.split(4096)])
