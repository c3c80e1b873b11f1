"""The target of a method that steers by a network with labels of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guidekit import GuidekitError, Run, Step, label_key, target_vector


class ScorerTarget:
    """The method's own fixed target, or else each text's, in the order of the network's labels."""

    def __init__(self, run: Run, labels: Sequence[str], target: str | None) -> None:
        device = run.model.device
        self.fixed: Tensor | None = None
        if target is not None:
            vector = target_vector(target, labels, "the target")
            self.fixed = torch.tensor(vector, device=device)
            run.steer_by(dict(zip(labels, vector, strict=True)))
            return
        own, targets = ([label_key(name) for name in names] for names in (labels, run.labels))
        if not targets or not set(targets) <= set(own):
            choices = ", ".join(labels)
            raise GuidekitError(f"its labels are not the target's; give target=, one of {choices}")
        self.matching = torch.tensor([[float(a == b) for b in own] for a in targets], device=device)
        run.steer_by(None)

    def of(self, step: Step) -> Tensor:
        """(rows, labels) probabilities."""
        if self.fixed is None:
            return step.target @ self.matching
        return self.fixed.expand(len(step.x_t), -1)
