"""Train the blocks' linear layers with int8 products, which VNNI runs at four times fp32's rate.

Weights, gradients and all else stay in fp32. The scaling is by row, as in SwitchBack (Wortsman et
al., 2304.13013), and here the weights' gradient is an int8 product too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from guidekit.models.layers.transformer import blocks_of
from guidekit.support.devices import has_fast_int8
from guidekit.support.errors import GuidekitError


def _rounded(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Integers, and the size of their unit, which is shared along `dim`."""
    unit = x.abs().amax(dim, keepdim=True).clamp(min=1e-30) / 127
    return (x * unit.reciprocal()).round().to(torch.int8), unit


class _Product(torch.autograd.Function):
    """x·weightᵀ. A unit is shared along the axis that a product sums, so that it factors out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        (a, a_unit), (b, b_unit) = _rounded(x, 1), _rounded(weight, 1)
        return torch._int_mm(a, b.T) * a_unit * b_unit.T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        g, g_unit = _rounded(gradients[0], 1)
        (a, a_unit), (b, b_unit) = _rounded(x * g_unit, 0), _rounded(weight, 0)
        return torch._int_mm(g, b) * g_unit * b_unit, torch._int_mm(g.T, a) * a_unit


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


def use_int8(network: nn.Module, device: torch.device) -> None:
    """Swap the layers in place. The weights keep their names, so nothing that is saved changes."""
    if not blocks_of(network):
        raise GuidekitError(
            "precision int8 is for adapters and guidekit's own transformer; set it to auto"
        )
    if not has_fast_int8(device):
        raise GuidekitError("precision int8 needs a CPU with AVX-512 VNNI; set it to auto")
    for block in blocks_of(network):
        for name, layer in list(block.named_children()):
            if isinstance(layer, nn.Linear):
                block.set_submodule(name, Int8Linear(layer.weight))
