"""The built-in kind of judge: a low-rank adapter and a linear head on a frozen text encoder."""

from typing import Any

import torch
from torch import Tensor, nn

RANK = 16
_GAIN = 2.0  # LoRA's alpha / rank


class LowRank(nn.Module):
    """A frozen linear layer plus a trained product of two thin matrices (LoRA, 2106.09685)."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(_GAIN * self.down(x))

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        self.frozen.weight += _GAIN * self.up.weight @ self.down.weight
        return self.frozen


class AdaptedEncoder(nn.Module):
    """Label logits from the mean of an encoder's outputs."""

    def __init__(self, encoder: Any, labels: int) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False)
        for name, layer in list(encoder.named_modules()):
            if isinstance(layer, nn.Linear) and "pooler" not in name:
                encoder.set_submodule(name, LowRank(layer))
        self.head = nn.Linear(encoder.config.hidden_size, labels)

    def forward(self, input_ids: Tensor) -> Tensor:
        """(rows, labels) logits for rows of one length."""
        return self.head(self.encoder(input_ids=input_ids).last_hidden_state.mean(1))

    def train(self, mode: bool = True) -> "AdaptedEncoder":
        """Keep the encoder's dropout off: the adapter is too small to need it."""
        return super().train(False)

    def load_adapter(self, weights: dict[str, Tensor]) -> None:
        """Fold trained weights into the encoder, which then runs at its own speed."""
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                parameter.data.copy_(weights[name])
        for name, layer in list(self.encoder.named_modules()):
            if isinstance(layer, LowRank):
                self.encoder.set_submodule(name, layer.merged())
