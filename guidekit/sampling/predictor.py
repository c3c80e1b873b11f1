"""Make the predictions that plugins ask for, in as few passes as can be."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from guidekit.diffusion.level import Level
from guidekit.diffusion.prediction import Prediction
from guidekit.models.model import Context, Model, Query
from guidekit.sampling.branch import Branch
from guidekit.sampling.dispatch import Call
from guidekit.sampling.reuse import Reuse

if TYPE_CHECKING:
    from guidekit.sampling.batch import Batch


class Asker(NamedTuple):
    """Who asked for a branch: a plugin, by its place in the run, and its name for the branch."""

    place: int
    name: str


_PLAIN = Asker(-1, "plain")


@dataclass(eq=False)
class _Request:
    """A branch with all its defaults filled in, and everyone who asked for just that."""

    model: Model
    state: Tensor
    skip_layers: tuple[int, ...]
    condition: Tensor | None
    contexts: list[Context]
    previous: Tensor | None
    askers: list[Asker]

    def shares_a_pass_with(self, other: "_Request") -> bool:
        same_network = self.model is other.model and self.skip_layers == other.skip_layers
        return same_network and self.state is other.state

    def is_same_as(self, other: "_Request") -> bool:
        """Tensors are compared by identity, since their values are on the device."""
        same_inputs = self.condition is other.condition and self.previous is other.previous
        return self.shares_a_pass_with(other) and same_inputs and self.contexts == other.contexts


class Predictor:
    """`made` holds the predictions of the step in hand."""

    def __init__(self, batch: "Batch") -> None:
        self._batch, self._step = batch, batch.step
        self.made: dict[Asker, Prediction] = {}
        self._memories: dict[Asker, Tensor] = {}  # the last step's x0, for self-conditioning
        self._reuse = Reuse()

    def combined(self) -> Prediction:
        """Predict every plugin's branches, and let the one that combines do so."""
        batch, run = self._batch, self._step.run
        if run.model.self_conditioned:
            self._memories = {asker: prediction.x0 for asker, prediction in self.made.items()}
        self.made = {}
        opens_nothing = self._step.level == self._step.next_level
        self._reuse.begin(keeping=opens_nothing and run.predicts_everywhere)

        wanted, resting = self._ask_plugins()
        combiner = next((c for c in run.calls["combine"] if c.place not in resting), None)
        if combiner is None:
            label = None if run.withholds_label else self._step.condition
            wanted[_PLAIN] = Branch(label, context=True)
        self._predict(wanted)

        if combiner is None:
            return self.made[_PLAIN]
        return batch.checks.prediction(
            combiner, batch.call(combiner, predictions=self.of(combiner))
        )

    def nothing(self) -> Prediction:
        """The empty prediction of a step that needs none."""
        self.made = {}
        return self._run_pass([self._request(_PLAIN, Branch(None))])[0]

    def predict_now(self, branch: Branch, state: Tensor | None, level: Level | None) -> Prediction:
        """For a plugin in the middle of a hook."""
        caller = self._batch.caller
        assert caller is not None
        branch = branch if state is None else replace(branch, state=state)
        self._batch.checks.branches(caller, {"predict": branch})
        asker = Asker(caller.place, f"predict{len(self.of(caller))}")
        self._memories.pop(asker, None)  # a call made in passing has no memory of its own
        self.made[asker] = self._run_pass([self._request(asker, branch)], level)[0]
        return self.made[asker]

    def of(self, call: Call) -> dict[str, Prediction]:
        """One plugin's own predictions."""
        return {asker.name: made for asker, made in self.made.items() if asker.place == call.place}

    def by_name(self) -> dict[str, Prediction]:
        """All of them, as `plain` or as in `cfg.u`. A plugin's second copy is as in `cfg#2.u`."""
        names = [plugin.name for plugin in self._step.run.plugins]

        def title(asker: Asker) -> str:
            if asker == _PLAIN:
                return asker.name
            plugin = names[asker.place]
            copy = names[: asker.place + 1].count(plugin)
            return f"{plugin}{f'#{copy}' if copy > 1 else ''}.{asker.name}"

        return {title(asker): prediction for asker, prediction in self.made.items()}

    def keep(self, rows: Tensor) -> None:
        self.made = {asker: prediction.take(rows) for asker, prediction in self.made.items()}
        self._memories = {asker: x0[rows] for asker, x0 in self._memories.items()}

    def _ask_plugins(self) -> tuple[dict[Asker, Branch], set[int]]:
        """The branches that are wanted, and the places of the plugins that want none."""
        wanted: dict[Asker, Branch] = {}
        resting = set()
        for call in self._step.run.calls["branches"]:
            branches = self._batch.checks.branches(call, self._batch.call(call))
            wanted |= {Asker(call.place, name): branch for name, branch in branches.items()}
            if not branches:
                resting.add(call.place)
        return wanted, resting

    def _predict(self, wanted: dict[Asker, Branch]) -> None:
        distinct: list[_Request] = []
        for asker, branch in wanted.items():
            request = self._request(asker, branch)
            if twin := next(filter(request.is_same_as, distinct), None):
                twin.askers.append(asker)
            else:
                distinct.append(request)

        passes = defaultdict(list)
        for request in distinct:
            first_of_its_pass = next(filter(request.shares_a_pass_with, distinct))
            passes[first_of_its_pass].append(request)

        for requests in passes.values():
            for request, prediction in zip(requests, self._run_pass(requests), strict=True):
                self._batch.checks.finite("the denoiser", prediction.x0)
                self.made |= dict.fromkeys(request.askers, prediction)

    def _request(self, asker: Asker, branch: Branch) -> _Request:
        step = self._step
        model = branch.model or step.model
        memories = {"guided": step.previous, "own": self._memories.get(asker), "none": None}
        # Where the target is the judge's, the step's condition is zeros, which is no label.
        is_blank = step.run.labels_are_the_judges and branch.condition is step.condition
        return _Request(
            model=model,
            state=step.x_t if branch.state is None else branch.state,
            skip_layers=tuple(branch.skip_layers),
            condition=branch.condition if model.labels and not is_blank else None,
            contexts=self._contexts(branch),
            previous=memories[branch.memory] if model.self_conditioned else None,
            askers=[asker],
        )

    def _contexts(self, branch: Branch) -> list[Context]:
        own = self._step.contexts
        if isinstance(branch.context, str):
            return [Context(branch.context)] * len(own)
        if not self._step.run.has_context:
            return [Context()] * len(own)
        shown = branch.condition is not None if branch.context is None else branch.context
        return [Context(text, hidden=not shown) for text in own]

    def _run_pass(self, requests: list[_Request], level: Level | None = None) -> list[Prediction]:
        step, first, places = self._step, requests[0], self._batch.places
        shape = (len(first.state), len(first.model.labels))
        no_label = step.condition.new_zeros(())
        conditions = [no_label if r.condition is None else r.condition for r in requests]
        query = Query(
            state=first.state,
            level=level or step.level,
            places=places,
            conditions=torch.stack([condition.expand(shape) for condition in conditions]),
            contexts=[request.contexts for request in requests],
            previous=[request.previous for request in requests],
            known=step.known,
            skip_layers=first.skip_layers,
            temperature=step.run.temperature,
            bf16=step.run.bf16,
        )
        askers = tuple(request.askers[0] for request in requests)
        predictions, rows = self._reuse.predict(first.model, query, askers)
        texts = np.array(rows, int) // step.slots
        self._batch.passes["denoiser"] += len(requests) * np.bincount(texts, minlength=step.texts)
        return predictions
