"""A prediction that a plugin asks for."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

from guidekit.models.hidden import HiddenEdit
from guidekit.models.model import Model


@dataclass(frozen=True, eq=False)
class Branch:
    """`Branch(step.condition)` sees the label and the context. `Branch(None)` sees neither.

    `condition` is (rows, labels) or (labels,). `memory` is the branch's self-conditioning: the
    last guided x0, its own last x0, or none. `model` is the run's if None.

    `context` overrides what `condition` implies: True shows the row's context, False masks it,
    and a text takes its place. `state` takes the place of `step.x_t`. `edits` change its hidden
    states, beside those of the hook `edit_hidden`.
    """

    condition: Tensor | None = None
    memory: Literal["guided", "own", "none"] = "guided"
    model: Model | None = None
    skip_layers: tuple[int, ...] = ()
    _: KW_ONLY
    context: bool | str | None = None
    state: Tensor | None = None
    edits: Sequence[HiddenEdit] = ()
