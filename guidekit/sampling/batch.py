"""The loop's own record of one batch."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guidekit.diffusion.prediction import Prediction
from guidekit.sampling import noise
from guidekit.sampling.checks import Checks
from guidekit.sampling.dispatch import Call
from guidekit.sampling.plan import Plan
from guidekit.sampling.predictor import Predictor
from guidekit.sampling.run import Run
from guidekit.sampling.step import Step

_BY_ROW = ("x_t", "previous", "target", "condition", "known", "free", "eligible", "due")


class Batch:
    """Texts with equally many tokens, and equally many free ones. It moves `step` along.

    `passes` counts each network's calls for each text.
    """

    def __init__(self, run: Run, plans: Sequence[Plan]) -> None:
        self.run, self.process, device = run, run.model.process, run.model.device
        self.levels = run.levels_for(plans[0].free_count)
        self.keys = noise.row_keys(run.settings.seed, [p.index for p in plans], run.slots, device)
        self.keys ^= torch.tensor([[plan.variant] for plan in plans], device=device)
        self.stores: list[dict[str, Any]] = [{} for _ in run.plugins]
        self.passes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(plans), int))
        self.caller: Call | None = None

        # A cycle of references would keep the batch's tensors until the next garbage collection.
        step = self.step = Step(weakref.proxy(self))
        self.checks = Checks(step)
        self.predictor = Predictor(weakref.proxy(self))
        step.process = self.process.name
        step.indices = [plan.index for plan in plans]
        step.texts, step.slots = len(plans), run.slots
        step.length, step.free_count = len(plans[0].tokens), plans[0].free_count
        step.steps = len(self.levels) - 1

        rows = [plan for plan in plans for _ in range(run.slots)]
        tokens = torch.tensor([row.tokens for row in rows], device=device)
        step.target = torch.tensor([row.target for row in rows], device=device).float()
        step.condition = step.target
        if run.labels_are_the_judges:
            step.condition = torch.zeros(len(rows), len(run.model.labels), device=device)
        step.contexts = [row.context for row in rows]
        step.known = tokens if run.layout else None
        step.free = tokens < 0
        step.index, step.store, step.edited = 0, {}, False
        step.x_t = self.process.first_state(step)
        step.previous = torch.zeros_like(step.x_t)

    def begin(self, index: int) -> None:
        step = self.step
        step.index, step.progress, step.last = index, index / step.steps, index == step.steps - 1
        step.level, step.next_level = self.levels[index : index + 2]
        step.weight = 1.0
        self.places = self.process.places(step)
        step.places, step.changing = self.places.index, self.places.changing

    def call(self, call: Call, **arguments: Any) -> Any:
        """Call one plugin's hook, with its own store."""
        self.caller, self.step.store = call, self.stores[call.place]
        return call(step=self.step, **arguments)

    def move(self, step: Step, prediction: Prediction) -> tuple[Tensor, Any]:
        """Draw the next state, again and again while a plugin rejects some of its new tokens."""
        while True:
            state, move = self.process.move(step, prediction)
            caller, store = self.caller, self.step.store
            answers = [self.call(call, state=state) for call in self.run.calls["reject"]]
            self.caller, self.step.store = caller, store
            rejected = [answer & move.opened for answer in answers if answer is not None]
            if not any(answer.any() for answer in rejected):
                return state, move
            self.checks.finish()  # it stops once no token is left
            at_places = torch.stack(rejected).any(0).gather(1, step.places)
            drawn = state.gather(1, step.places).clamp(min=0)
            bans = torch.zeros_like(prediction.x0, dtype=torch.bool)
            prediction = prediction.without(
                bans.scatter_(2, drawn[..., None], at_places[..., None])
            )

    def keep(self, slots: Tensor) -> Tensor:
        """Go on with the (texts, new slots) chosen slots, and return their rows."""
        step = self.step
        firsts = torch.arange(step.texts, device=slots.device)[:, None] * step.slots
        rows = (firsts + slots).flatten()
        contexts = step.contexts[:: step.slots]
        step.slots = slots.shape[1]
        step.contexts = [context for context in contexts for _ in range(step.slots)]
        self.keys = self.keys[:, : step.slots]  # noise stays with the slot, so that copies part
        for name in _BY_ROW:
            if (tensor := getattr(step, name, None)) is not None:
                setattr(step, name, tensor[rows])
        self.places = self.places.take(rows)
        step.places, step.changing = self.places.index, self.places.changing
        for store in self.stores:
            by_row = {k: v for k, v in store.items() if isinstance(v, Tensor) and v.ndim}
            store |= {name: tensor[rows] for name, tensor in by_row.items()}
        self.predictor.keep(rows)
        return rows

    def cost(self, text: int) -> dict[str, int]:
        return {network: int(counts[text]) for network, counts in self.passes.items()}
