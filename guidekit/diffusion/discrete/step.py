"""What the processes over tokens tell the `draw` hook."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from guidekit.hooks.step import Step


class DiscreteStep(Step):
    @property
    def settled(self) -> Tensor:
        """(rows, the text's length): the tokens that this step keeps, and `MASK` elsewhere."""
        raise NotImplementedError

    @property
    def drawable(self) -> Tensor:
        """(rows, places), True where a token is drawn, whether or not it then stays."""
        raise NotImplementedError


@dataclass(frozen=True)
class Choice:
    """What a step's tokens are drawn from.

    `pick(columns, logits, rows)` is the loop's own draw, with its noise, top-k and top-p. It takes
    a (rows,) index into the places and (rows, vocabulary) logits, and gives (rows,) tokens. It
    raises if one of the rows in the (rows,) mask has no token left.
    """

    logits: Tensor  # (rows, places, vocabulary), after the penalty and the temperature; −∞ is a ban
    open: Tensor  # (rows, places), True where a token may be drawn
    needed: Tensor  # (rows, places): those of them whose token may stay
    settled: Tensor  # (rows, length): the tokens that stay in any case, and `MASK` elsewhere
    greedy: bool  # whether the likeliest tokens are wanted
    pick: Callable[[Tensor, Tensor, Tensor], Tensor]
