"""What the training loop needs to know about the thing it trains."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from guidekit.data.batching import Batches
from guidekit.data.corpus import Corpus


class Randomness:
    """The draws of one batch, which follow from a key alone.

    `host` decides what changes the flow of the code, so that no choice waits for the device.
    """

    def __init__(self, device: torch.device, *key: int) -> None:
        self.host = np.random.default_rng(key)
        self._generator = torch.Generator(device).manual_seed(int(self.host.integers(2**63)))

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._generator.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)

    def spread(self, count: int) -> Tensor:
        """Uniform draws that lie evenly over [0, 1), which steadies the loss."""
        return (self.uniform(1) + torch.arange(count, device=self._generator.device) / count) % 1


class Task(nn.Module, ABC):
    """A network with its loss. `recipe` is all that `--resume` needs to build it again."""

    kind: str
    network: nn.Module
    corpus: Corpus
    recipe: dict[str, Any]

    @abstractmethod
    def forward(self, tokens: Tensor, labels: Tensor, random: Randomness) -> Tensor:
        """The loss of each item of a batch: each token, or each row."""

    def report(self, held_out: Batches) -> dict[str, float]:
        """Figures beside the validation loss."""
        return {}

    def fixed(self) -> dict[str, Tensor]:
        """Tensors that are not trained, and that a checkpoint must hold all the same."""
        return {}

    def migrate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's tensors under the names that the network has now."""
        return tensors

    @abstractmethod
    def export(self, folder: Path, summary: dict[str, Any]) -> None:
        """Write the network, as it is now, for use."""
