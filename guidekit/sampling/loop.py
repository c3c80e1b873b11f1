"""The one sampling loop."""

from collections import defaultdict

import torch
from torch import Tensor

from guidekit.diffusion.prediction import Prediction
from guidekit.sampling.checks import Checks
from guidekit.sampling.step import Branch, Step

_CORE = -1


@torch.no_grad()
def denoise(step: Step) -> Tensor:
    """Take a batch from noise to its (texts, length) tokens."""
    run, calls, check = step.run, step.run.calls, Checks(step)
    for index in range(run.settings.steps):
        step.begin(index)
        for call in calls["weight"]:
            step.weight *= check.weight(call, call(step=step))

        prediction, asked = _predict(step, check)
        for call in calls["edit_prediction"]:
            edited = call(step=step, prediction=prediction, predictions=asked[call.place])
            prediction = prediction if edited is None else check.prediction(call, edited)

        move = run.update(step.x_t, prediction, step.level, step.next_level, run.settings.eta)
        state = move.mean + move.deviation * step.normal("move", *step.x_t.shape[1:])
        for call in calls["edit_state"]:
            edited = call(step=step, state=state, move=move)
            state = state if edited is None else check.state(call, edited)

        for call in calls["select"]:
            if (slots := call(step=step, prediction=prediction)) is not None:
                rows = step.keep(check.slots(call, slots))
                prediction, state = prediction.with_x0(prediction.x0[rows]), state[rows]
        for call in calls["observe"]:
            call(step=step, prediction=prediction, state=state)
        step.x_t, step.previous = state, prediction.x0
    check.finish()
    return step.model.nearest(step.previous[:: step.slots])


def _predict(step: Step, check: Checks) -> tuple[Prediction, dict[int, dict[str, Prediction]]]:
    """The combined prediction, and those that each plugin asked for."""
    calls = step.run.calls
    wanted = {call.place: check.branches(call, call(step=step)) for call in calls["branches"]}
    combiner = next((call for call in calls["combine"] if wanted.get(call.place) != {}), None)
    if combiner is None:
        withheld = step.run.withholding and not calls["combine"]
        wanted[_CORE] = {"plain": Branch(None if withheld else step.condition)}

    # A pass runs one network. Within it, branches that several plugins ask for are made once.
    passes: dict[object, dict[object, list[tuple[int, str]]]] = defaultdict(dict)
    for place, branches in wanted.items():
        for name, branch in branches.items():
            network = branch.model or step.model, tuple(branch.skip_layers)
            memory = (place, name) if branch.memory == "own" else branch.memory
            passes[network].setdefault((id(branch.condition), memory), []).append((place, name))
    made: dict[int, dict[str, Prediction]] = defaultdict(dict)
    memories, step.memories = step.memories, {}
    for askers in (list(alike.values()) for alike in passes.values()):
        together = [(wanted[p][n], memories.get((p, n))) for (p, n), *_ in askers]
        for keys, prediction in zip(askers, step.predict_together(together, step.x_t), strict=True):
            check.finite("the denoiser", prediction.x0)
            for place, name in keys:
                made[place][name], step.memories[place, name] = prediction, prediction.x0

    if combiner is None:
        return made[_CORE]["plain"], made
    return check.prediction(combiner, combiner(step=step, predictions=made[combiner.place])), made
