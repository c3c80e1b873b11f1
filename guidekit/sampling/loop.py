"""The one sampling loop."""

import torch
from torch import Tensor

from guidekit.diffusion.prediction import Prediction
from guidekit.sampling.batch import Batch


@torch.no_grad()
def denoise(batch: Batch) -> Tensor:
    """Take a batch from its fully corrupted state to its (texts, length) tokens."""
    step, process, calls, check = batch.step, batch.process, batch.run.calls, batch.checks
    for index in range(step.steps):
        batch.begin(index)
        for call in calls["weight"]:
            step.weight *= check.weight(call, batch.call(call))

        prediction = _guided(batch) if batch.places.rows else batch.predictor.nothing()

        state, move = batch.move(step, prediction)
        for call in calls["edit_state"]:
            edited = batch.call(call, state=state, move=move, prediction=prediction)
            if edited is not None:
                state, step.edited = check.state(call, edited), True
        state = process.hold_state(step, state, move)

        for call in calls["select"]:
            slots = batch.call(call, prediction=prediction, state=state)
            if slots is not None:
                rows = batch.keep(check.slots(call, slots))
                prediction, state = prediction.take(rows), state[rows]

        for call in calls["observe"]:
            predictions = batch.predictor.by_name()
            batch.call(call, prediction=prediction, state=state, predictions=predictions)
        step.x_t, step.previous = state, prediction.x0
    check.finish()
    return process.read_tokens(step, prediction, state)[:: step.slots]


def _guided(batch: Batch) -> Prediction:
    """Predict, combine, and edit."""
    prediction = batch.predictor.combined()
    for call in batch.run.calls["edit_prediction"]:
        edited = batch.call(call, prediction=prediction, predictions=batch.predictor.of(call))
        if edited is not None:
            edited, earlier = batch.checks.prediction(call, edited), prediction.banned
            prediction = edited if earlier is None else edited.without(earlier)
    return batch.process.hold_prediction(batch.step, prediction)
