"""Tell a step's branches apart. Hooks give only their names, so `c` and `u` go by convention."""

import re
from collections.abc import Mapping

from guidekit.hooks.run import Run
from guidekit.models.prediction import Prediction

_IN_PASSING = re.compile(r"\.predict\d+$")  # made by `step.predict`


class Branches:
    """`roles` says of each known branch whether it sees the condition: with, without or context."""

    def __init__(self, run: Run) -> None:
        combiner = run.combiner.name if run.combiner else ""
        self._prefix = f"{combiner}."
        self.has_condition = _model_has_target(run) or run.has_context
        self.roles = {"plain": _role_of_plain(run)}
        if combiner:
            self.roles |= {f"{combiner}.c": "with", f"{combiner}.u": "without"}

    def worth_showing(self, predictions: Mapping[str, Prediction]) -> dict[str, Prediction]:
        """Calls in passing mostly try out other states. Only the combiner's are part of a mix."""
        return {
            name: prediction
            for name, prediction in predictions.items()
            if name.startswith(self._prefix) or not _IN_PASSING.search(name)
        }

    def unguided(self, predictions: Mapping[str, Prediction]) -> Prediction | None:
        """What the step would have used with no guidance. The push is measured from it."""
        combined = [name for name in predictions if name.startswith(self._prefix)]
        preferred = ["plain", f"{self._prefix}c", *combined]
        return next((predictions[name] for name in preferred if name in predictions), None)


def _model_has_target(run: Run) -> bool:
    return bool(run.model.labels) and not run.labels_are_the_judges


def _role_of_plain(run: Run) -> str:
    if not (run.withholds_label and _model_has_target(run)):
        return "with"
    return "context" if run.has_context else "without"
