"""The base class of methods that hold a whole text to a regular set of texts."""

from typing import Any

from torch import Tensor

from guidekit import MASK, Choice, Guidance, GuidekitError, Prediction, Run, Step, UniformStep
from guidekit_plugins.methods._constraints.expressions import Expression


class Constraint(Guidance):
    """A subclass defines `texts`. It holds at any weight, as given tokens do."""

    abstract = True
    processes = ("masked", "uniform")
    suggested_order = "left"

    def texts(self, run: Run) -> Expression:
        raise NotImplementedError

    def start(self, run: Run) -> None:
        from guidekit_plugins.methods._constraints.guard import Guard  # it is slow to import

        try:
            self.guard = Guard(self.texts(run), run, self.name)
        except RecursionError:
            raise GuidekitError("it is nested too deeply") from None
        run.ask_for_room(2 * self.guard.fewest_tokens)
        run.check_layouts(self.guard.check_layout)

    def draw(self, step: Step, choice: Choice, prediction: Prediction) -> Tensor:
        return self.guard.draw(step, choice, prediction)

    def edit_state(self, step: Step, state: Tensor, move: Any) -> Tensor:
        if not state.equal(move.state):
            state = self.without_harmful_edits(step, state, move)
        if (filler := self.guard.automaton.filler) is not None:
            # Only more of it can follow the filler, so those places need no pass.
            has_ended = (state == filler).cumsum(-1) > 0
            state = state.masked_fill(has_ended & (state == MASK), filler)
        return state

    def without_harmful_edits(self, step: Step, state: Tensor, move: Any) -> Tensor:
        """Undo the other plugins' edits of a row, if they leave no valid text."""
        settled = state
        if isinstance(step, UniformStep):
            settled = state.where(move.clean, MASK)[:, : step.limit]
        return state.where(self.guard.can_finish(step, settled)[:, None], move.state)

    def observe(self, step: Step, prediction: Prediction, state: Tensor) -> None:
        if step.last:
            self.guard.check_texts(step.model.decode(step.tokens(prediction, state)))
