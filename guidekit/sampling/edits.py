"""Which edits of hidden states hold at each place of a group's texts.

In a model that writes from the left, a token keeps the edits of the step that drew it, and a given
token has none. So a schedule never makes a cache stale. In any other, all places have the step's.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from operator import add

from torch import Tensor

from guidekit.hooks.step import Step
from guidekit.models.codec import MASK
from guidekit.models.hidden import HiddenEdit, RowEdits


class Edits:
    """Serves one group. Each list has an entry for each row, or is empty if nothing is edited."""

    def __init__(self) -> None:
        self._shared: list[RowEdits] = []
        self._by_branch: dict[object, list[RowEdits]] = {}

    def set_shared(self, step: Step, edits: Sequence[HiddenEdit]) -> None:
        self._shared = _placed(step, edits, self._shared)

    def set_branches(self, step: Step, edits: Mapping[object, Sequence[HiddenEdit]]) -> None:
        """A branch that is not asked for in this step has no edits in it."""
        self._by_branch = {
            name: _placed(step, edits.get(name, ()), self._by_branch.get(name, []))
            for name in {**self._by_branch, **edits}
        }

    def of(
        self, step: Step, name: object, edits: Sequence[HiddenEdit], shared: bool
    ) -> list[RowEdits]:
        """A branch's own edits, and the `shared` ones. One that is asked aside has no past."""
        own = self._by_branch[name] if name in self._by_branch else _placed(step, edits, [])
        pairs = zip_longest(self._shared if shared else [], own, fillvalue=())
        return [tuple(map(add, a, b)) if a and b else a or b for a, b in pairs]

    def keep(self, rows: Tensor) -> None:
        for edits in filter(None, [self._shared, *self._by_branch.values()]):
            edits[:] = [edits[row] for row in rows.tolist()]


def _placed(step: Step, edits: Sequence[HiddenEdit], earlier: list[RowEdits]) -> list[RowEdits]:
    rows, length = step.x_t.shape[:2]
    acting = [edit for edit in edits if edit.scale]
    tokens_keep_theirs = step.model.left_to_right and step.process == "masked"
    if not (acting or (earlier and tokens_keep_theirs)):
        return []
    now = [tuple(edit.of_row(row) for edit in acting) for row in range(rows)]
    if not tokens_keep_theirs:
        return [(own,) * length for own in now]

    placed = earlier[:] or [((),) * length] * rows
    for row, masks in enumerate((step.x_t == MASK).tolist()):
        if step.counts[row]:  # a row that only waits for its group is as it would be alone
            pairs = zip(masks, placed[row], strict=True)
            placed[row] = tuple(now[row] if is_mask else before for is_mask, before in pairs)
    return placed
