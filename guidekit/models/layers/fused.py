"""The elementwise steps of a block, in few passes over memory, for a CPU that does not compile.

Each gives what its plain formula in `transformer.py` gives. It writes into slices, where that
formula pads, rolls and copies. Autograd is slow at such writes, so the gradients are written out.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class _Mixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
        h = torch.addcmul(shift, x, scale)
        ctx.save_for_backward(x, scale, weights, h)
        return _with_neighbours(h, left=weights[0], right=weights[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        x, scale, weights, h = ctx.saved_tensors
        of_left = (gradient[:, 1:] * h[:, :-1]).sum((0, 1))
        of_right = (gradient[:, :-1] * h[:, 1:]).sum((0, 1))
        of_h = _with_neighbours(gradient, left=weights[1], right=weights[0])
        of_shift = of_h.sum(1, keepdim=True)
        of_scale = (of_h * x).sum(1, keepdim=True)
        return of_h.mul_(scale), of_shift, of_scale, torch.stack([of_left, of_right])


def _with_neighbours(h: Tensor, left: Tensor, right: Tensor) -> Tensor:
    out = torch.empty_like(h)
    out[:, 0] = h[:, 0]
    torch.addcmul(h[:, 1:], h[:, :-1], left, out=out[:, 1:])
    out[:, :-1].addcmul_(h[:, 1:], right)
    return out


class _Heads(torch.autograd.Function):
    """The rotation is also the copy that brings each head's tokens together."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turn: Tensor) -> tuple[Tensor, ...]:
        cos, sin = turn.to(qkv.dtype)
        ctx.save_for_backward(cos, sin)
        by_head = qkv.permute(2, 0, 3, 1, 4)
        rotated = qkv.new_empty(by_head[:2].shape)
        _rotate(by_head[:2], cos, sin, out=rotated)
        return rotated[0], rotated[1], by_head[2].contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_q: Tensor, of_k: Tensor, of_v: Tensor) -> tuple[Tensor, None]:
        cos, sin = ctx.saved_tensors
        rows, heads, length, size = of_q.shape
        of_qkv = of_q.new_empty(rows, length, 3, heads, size)
        by_head = of_qkv.permute(2, 0, 3, 1, 4)
        _rotate(of_q, cos, -sin, out=by_head[0])
        _rotate(of_k, cos, -sin, out=by_head[1])
        by_head[2] = of_v
        return of_qkv, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    half = x.shape[-1] // 2
    torch.mul(x, cos, out=out)
    out[..., :half].addcmul_(x[..., half:], sin[:, :half])
    out[..., half:].addcmul_(x[..., :half], sin[:, half:])


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.relu_())
        return x.square()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return torch.addcmul(gradient.new_zeros(()), gradient, positive, value=2)


def mixed(x: Tensor, shift: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    return _Mixed.apply(x, shift, scale, weights)


def heads(qkv: Tensor, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _Heads.apply(qkv, turn)


def squared_relu(x: Tensor) -> Tensor:
    """It overwrites x."""
    return _SquaredRelu.apply(x) if x.requires_grad else x.relu_().square_()
