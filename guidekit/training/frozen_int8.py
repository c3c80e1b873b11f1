"""Run an adapter's frozen base in int8, forward and backward. The adapter stays in fp32.

Frozen weights are rounded once and need no gradient, so this pays on any x86 CPU with AVX2.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from guidekit.models.layers.linear import Int8Matrix, plain_layers
from guidekit.support.devices import require_int8


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Int8Matrix, transposed: Int8Matrix) -> Tensor:
        ctx.transposed = transposed
        return matrix.times(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed.times(gradient), None, None


class FrozenInt8Linear(nn.Linear):
    """Validation takes no gradients and runs in fp32, as the saved adapter will."""

    matrices: tuple[Int8Matrix, Int8Matrix]

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(input)
        output = _Product.apply(input, *self.matrices)
        return output if self.bias is None else output + self.bias


def use_frozen_int8(blocks: nn.Module, device: torch.device) -> None:
    """Switch the frozen layers of a network's blocks.

    The output layer is not for this: most of its gradient is small probabilities, which would
    round to 0.
    """
    require_int8(device)
    for layer in plain_layers(blocks):
        if not layer.weight.requires_grad:
            layer.__class__ = FrozenInt8Linear
            matrices = Int8Matrix(layer.weight), Int8Matrix(layer.weight.T)
            cast(FrozenInt8Linear, layer).matrices = matrices
