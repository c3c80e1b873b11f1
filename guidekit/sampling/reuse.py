"""Reuse a masked model's predictions for the rows whose input has not changed.

Such a model does not read the level (Ou et al., 2406.03736). A step that opens nothing makes no
pass, unless a plugin wants predictions everywhere. Then the next step asks for the same again.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch

from guidekit.diffusion.prediction import Prediction
from guidekit.models.masked import MaskedModel
from guidekit.models.model import Model, Query
from guidekit.support.devices import send

_Pass = tuple[Query, list[Prediction]]


class Reuse:
    """Holds the passes of a step that stays at its level, for the step after it."""

    def __init__(self) -> None:
        self._earlier: dict[Hashable, _Pass] = {}
        self._kept: dict[Hashable, _Pass] = {}
        self._keeping = False

    def begin(self, keeping: bool) -> None:
        """Start a step, and say whether its passes are worth keeping."""
        self._earlier, self._kept, self._keeping = self._kept, {}, keeping

    def predict(
        self, model: Model, query: Query, askers: Hashable
    ) -> tuple[list[Prediction], list[int]]:
        """A prediction for each branch, and the rows that the network was run on."""
        reusable = isinstance(model, MaskedModel) and not torch.is_grad_enabled()
        if not (reusable and query.places.rows and (self._keeping or self._earlier)):
            return model.predict(query), query.places.rows

        key = (askers, model, query.skip_layers, tuple(map(tuple, query.contexts)))
        if key in self._earlier:
            predictions, rows = _updated(model, query, *self._earlier[key])
        else:
            predictions, rows = model.predict(query), query.places.rows
        if self._keeping:
            self._kept[key] = query, predictions
        return predictions, rows


def _updated(
    model: Model, query: Query, earlier: Query, predictions: list[Prediction]
) -> tuple[list[Prediction], list[int]]:
    """The earlier predictions with the changed rows made anew, and those rows."""
    new_state = (query.state != earlier.state).any(-1)
    new_label = (query.conditions != earlier.conditions).any(-1).any(0)
    changed = (new_state | new_label).tolist()
    predicted = set(earlier.places.rows)
    rows = [row for row in query.places.rows if changed[row] or row not in predicted]
    if not rows:
        return predictions, rows

    fresh = model.predict(replace(query, places=replace(query.places, rows=rows)))
    index = send(rows, query.state.device)
    merged = [
        old.with_x0(old.x0.index_copy(0, index, new.x0[index]))
        for old, new in zip(predictions, fresh, strict=True)
    ]
    return merged, rows
