"""What classifiers of corrupted texts share, whatever their process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from guidekit.models.judges.base import single_label_reward
from guidekit.models.level import Level
from guidekit.models.model import Model
from guidekit.models.storage.folder import save_folder
from guidekit.plugin.options import Options
from guidekit.support.labels import target_vector


class Classifier(nn.Module, ABC):
    """It reads the state through one model's frozen `embeddings`, which are not saved with it."""

    kind: ClassVar[str]
    shape_class: ClassVar[type[Options]]
    embeddings: Tensor

    def __init__(self, shape: Any, model: Model, labels: list[str]) -> None:
        super().__init__()
        self.shape, self.labels, self.fingerprint = shape, labels, model.fingerprint
        self.register_buffer("embeddings", model.embeddings, persistent=False)

    @abstractmethod
    def forward(self, x_t: Tensor, progress: Tensor) -> Tensor:
        """(rows, labels) logits, for a state at each row's progress."""

    @abstractmethod
    def log_probabilities(self, x_t: Tensor, level: Level) -> Tensor:
        """(rows, labels) log p(label | x_t)."""

    @abstractmethod
    def clean_log_probabilities(self, tokens: Tensor) -> Tensor:
        """The same for finished (rows, length) tokens."""

    def reward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """A judge's reward, for finished tokens and (rows, labels) targets."""
        return single_label_reward(self.clean_log_probabilities(tokens).exp(), targets)

    def condition(self, target: str | Mapping[str, float]) -> Tensor:
        """The (labels,) vector of a label, or of weights by name."""
        vector = target_vector(target, self.labels, "the target")
        return torch.tensor(vector, device=self.embeddings.device)

    def save(self, folder: Path, card: str) -> None:
        header = {
            "labels": self.labels,
            "architecture": self.shape.values(),
            "embeddings": self.fingerprint,
        }
        save_folder(folder, self.kind, header, self.state_dict(), card)
