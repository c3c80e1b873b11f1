"""The target of a method that steers by a network with labels of its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from guidekit import GuidekitError, Judge, Run, Step, label_key, target_vector


class ScorerTarget:
    """The method's own fixed target, or else each text's, in the order of a classifier's labels."""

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
            raise _other_labels(labels)
        self.matching = torch.tensor([[float(a == b) for b in own] for a in targets], device=device)
        run.steer_by(None)

    def of(self, step: Step) -> Tensor:
        """(rows, labels) probabilities."""
        if self.fixed is None:
            return step.target @ self.matching
        return self.fixed.expand(len(step.x_t), -1)


class JudgeTarget:
    """The same in the order of a judge's labels, with NaN for those that are free."""

    def __init__(self, run: Run, judge: Judge, target: str | None) -> None:
        self.judge, self.names = judge, run.labels
        self.fixed: Tensor | None = None
        if target is not None:
            vector = judge.target_vector(target, "the target")
            self.fixed = torch.tensor(vector)
            pairs = zip(judge.labels, vector, strict=True)
            run.steer_by({label: weight for label, weight in pairs if not math.isnan(weight)})
        elif run.labels and all(map(judge.knows, run.labels)):
            run.steer_by(None)
        else:
            raise _other_labels(judge.labels)

    def of(self, step: Step) -> Tensor:
        """(rows, labels) probabilities on the CPU, where a judge's scores are."""
        if self.fixed is None:
            return self.judge.aligned(step.target.cpu(), self.names, "the target")
        return self.fixed.expand(len(step.x_t), -1)


def _other_labels(labels: Sequence[str]) -> GuidekitError:
    return GuidekitError(
        f"its labels are not the target's; give target=, one of {', '.join(labels)}"
    )
