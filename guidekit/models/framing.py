"""Set a masked state among the tokens that its network expects: markers, a context, padding."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from guidekit.diffusion.masked import MASK
from guidekit.models.codec import Frame
from guidekit.models.model import Context
from guidekit.support.devices import send

_REMEMBERED = 64  # layouts; each step of a batch asks for the same few


class Framed(NamedTuple):
    """(rows, width) `tokens`, and the position at which each row's text `starts`.

    `attention` is False at padding, and is None if there is none. Rows are padded on the right, so
    that padding moves no token's position.
    """

    tokens: Tensor
    attention: Tensor | None
    starts: Tensor


class Framer:
    """`frame` gives the tokens around a text that has this context."""

    def __init__(self, frame: Callable[[str], Frame], mask_id: int) -> None:
        self._layout = lru_cache(_REMEMBERED)(partial(_layout, frame))
        self._mask_id = mask_id

    def __call__(self, state: Tensor, contexts: Sequence[Context]) -> Framed:
        length = state.shape[1]
        layout = self._layout(tuple(contexts), length, state.device)
        positions = layout.starts[:, None] + torch.arange(length, device=state.device)
        tokens = layout.tokens.scatter(1, positions, state)
        return layout._replace(tokens=tokens.masked_fill(tokens == MASK, self._mask_id))


def _layout(
    frame_of: Callable[[str], Frame],
    contexts: tuple[Context, ...],
    length: int,
    device: torch.device,
) -> Framed:
    """The rows with masks in place of their texts."""
    lines, starts = [], []
    for context in contexts:
        frame = frame_of(context.text)
        shown = [MASK] * len(frame.context) if context.hidden else frame.context
        head = [*frame.before, *shown, *frame.between]
        lines.append(head + [MASK] * length + [*frame.after])
        starts.append(len(head))

    sizes = [len(line) for line in lines]
    width = max(sizes)
    tokens = send([line + [MASK] * (width - len(line)) for line in lines], device)
    attention = None
    if min(sizes) < width:
        attention = torch.arange(width, device=device) < send(sizes, device)[:, None]
    return Framed(tokens, attention, send(starts, device))
