"""The random draws of one training batch."""

import numpy as np
import torch
from torch import Tensor


class Randomness:
    """The draws of one batch, which follow from a key alone.

    `host` decides what changes the flow of the code, so that no choice waits for the device.
    """

    def __init__(self, device: torch.device, *key: int) -> None:
        self.host = np.random.default_rng(key)
        self.generator = torch.Generator(device).manual_seed(int(self.host.integers(2**63)))

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)

    def spread(self, count: int) -> Tensor:
        """Uniform draws that lie evenly over [0, 1), which steadies the loss."""
        return (self.uniform(1) + torch.arange(count, device=self.generator.device) / count) % 1
