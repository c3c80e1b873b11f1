"""Set masked states among the tokens that their network expects: markers, a context, padding."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from guidekit.models.codec import MASK, Context, Frame
from guidekit.support.devices import send

_REMEMBERED = 64  # layouts; each step of a batch asks for the same few


class Inputs(NamedTuple):
    """(rows, width) `tokens`, and the position at which each row's text `starts`.

    `attention` is False at padding, and is None if there is none. Rows are padded on the right, so
    that padding moves no token's position.
    """

    tokens: Tensor
    attention: Tensor | None
    starts: Tensor


class InputBuilder:
    """`frame` gives the tokens around a text that has this context."""

    def __init__(self, frame: Callable[[Context], Frame], mask_id: int) -> None:
        self._layout = lru_cache(_REMEMBERED)(partial(_layout, frame))
        self._mask_id = mask_id

    def __call__(
        self, state: Tensor, contexts: Sequence[Context], lengths: Sequence[int]
    ) -> Inputs:
        """Each row's text is the first of its `lengths` in the state."""
        inputs, in_text, places = self._layout(tuple(contexts), tuple(lengths), state.device)
        tokens = state.gather(1, places).where(in_text, inputs.tokens)
        return inputs._replace(tokens=tokens.masked_fill(tokens == MASK, self._mask_id))


def _layout(
    frame_of: Callable[[Context], Frame],
    contexts: tuple[Context, ...],
    lengths: tuple[int, ...],
    device: torch.device,
) -> tuple[Inputs, Tensor, Tensor]:
    """The rows with masks for their texts, where those stand, and each position's place in one."""
    frames = [frame_of(context) for context in contexts]
    lines = [
        [*frame.head, *[MASK] * length, *frame.after]
        for frame, length in zip(frames, lengths, strict=True)
    ]
    sizes = [len(line) for line in lines]
    width = max(sizes)
    tokens = send([line + [MASK] * (width - len(line)) for line in lines], device)

    positions = torch.arange(width, device=device)
    attention = positions < send(sizes, device)[:, None] if min(sizes) < width else None
    starts = send([len(frame.head) for frame in frames], device)
    places = positions - starts[:, None]
    in_text = (places >= 0) & (places < send(list(lengths), device)[:, None])
    return Inputs(tokens, attention, starts), in_text, places.where(in_text, 0)
