"""What a plugin sees of a batch at one step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from guidekit.diffusion.prediction import Prediction
from guidekit.models.model import Model
from guidekit.sampling import noise
from guidekit.sampling.plan import Plan
from guidekit.sampling.run import Run


@dataclass(frozen=True, eq=False)
class Branch:
    """A prediction to make.

    `condition` is (rows, labels) or (labels,), or None for no label. `memory` is the branch's
    self-conditioning: the last guided x0, its own last x0, or none. `model` is the run's if None.
    """

    condition: Tensor | None = None
    memory: Literal["guided", "own", "none"] = "guided"
    model: Model | None = None
    skip_layers: tuple[int, ...] = ()


class Step:
    """A batch of texts of one length. Row `text·slots + slot` is one candidate for one text.

    `x_t` is the (rows, length, dimensions) state at `level`, and `previous` the last guided x0.
    `indices` numbers the texts, `condition` holds the (rows, labels) targets, and `known` any
    given (rows, length) tokens. `store` is the calling plugin's own dictionary for this batch. Its
    tensors have one entry a row, and follow the rows through `select`.
    """

    def __init__(self, run: Run, plans: Sequence[Plan]) -> None:
        self.run, self.model, self.slots, self.texts = run, run.model, run.slots, len(plans)
        self.stores: list[dict[str, Any]] = [{} for _ in run.plugins]
        self.store: dict[str, Any] = {}
        self.memories: dict[tuple[int, str], Tensor] = {}
        self.passes: Counter[str] = Counter()
        device, self.indices = self.model.device, [plan.index for plan in plans]
        self._keys = noise.row_keys(run.settings.seed, self.indices, self.slots, device)
        rows = [plan for plan in plans for _ in range(self.slots)]
        self.condition = torch.tensor([row.target for row in rows], device=device)
        self.known = (
            torch.tensor([row.tokens for row in rows], device=device) if run.layout else None
        )
        self.begin(0)
        self.x_t = self.normal("start", len(plans[0].tokens), self.model.embeddings.shape[1])
        self.previous = torch.zeros_like(self.x_t)

    def scale(self, scale: float) -> float:
        """This step's scale, for a method that is plain conditioning at 1: 1 + (scale − 1)·f."""
        return 1 + (scale - 1) * self.weight

    def normal(self, use: str, *shape: int) -> Tensor:
        """(rows, *shape) draws, fixed by the seed, the text, the slot, the step and `use`."""
        return noise.normal(self._keys, noise.key(self.index, use), shape)

    def uniform(self, use: str, *shape: int) -> Tensor:
        """As `normal`, between 0 and 1."""
        return noise.uniform(self._keys, noise.key(self.index, use), shape)

    def count_pass(self, network: str) -> None:
        """Add one pass of a plugin's own network, over all rows, to the cost."""
        self.passes[network] += self.slots

    def predict(self, branch: Branch, x_t: Tensor | None = None) -> Prediction:
        """Call the denoiser at this step's level: on another state, or with gradients."""
        return self.predict_together([(branch, None)], self.x_t if x_t is None else x_t)[0]

    # The rest is the loop's.

    def begin(self, index: int) -> None:
        steps = self.run.settings.steps
        self.index, self.progress, self.last = index, index / steps, index == steps - 1
        self.level, self.next_level = self.run.levels[index : index + 2]
        self.weight = 1.0

    def predict_together(
        self, branches: Sequence[tuple[Branch, Tensor | None]], x_t: Tensor
    ) -> list[Prediction]:
        """One pass for branches, with their own last x0, that share a model and its layers."""
        first = branches[0][0]
        model = first.model or self.model
        conditions, memories = [], []
        for branch, own in branches:
            given = x_t.new_zeros(()) if branch.condition is None else branch.condition
            conditions.append(given.expand(len(x_t), len(model.labels)))
            memory = {"guided": self.previous, "own": own, "none": None}[branch.memory]
            memories.append(torch.zeros_like(x_t) if memory is None else memory)
        self.passes["denoiser"] += len(branches) * self.slots
        return model.predict(
            x_t,
            self.level,
            torch.stack(conditions),
            previous=torch.stack(memories),
            known=self.known,
            skip_layers=first.skip_layers,
            temperature=self.run.temperature,
            bf16=self.run.bf16,
        )

    def keep(self, slots: Tensor) -> Tensor:
        """Go on with the (texts, new slots) chosen slots, and return their rows."""
        firsts = torch.arange(self.texts, device=slots.device)[:, None] * self.slots
        rows = (firsts + slots).flatten()
        self.slots = slots.shape[1]
        self._keys = self._keys[:, : self.slots]
        self.x_t, self.condition, self.previous = (
            tensor[rows] for tensor in (self.x_t, self.condition, self.previous)
        )
        self.known = None if self.known is None else self.known[rows]
        stores: list[dict[Any, Any]] = [*self.stores, self.memories]
        for store in stores:
            store |= {k: v[rows] for k, v in store.items() if isinstance(v, Tensor) and v.ndim}
        return rows
