"""Dhariwal and Nichol, 2105.05233, with the repeated updates of Li et al., 2205.14217."""

import torch
from torch import Tensor

from guidekit import Guidance, GuidekitError, Move, Run, Step, load_classifier, option


class ClassifierGuidance(Guidance):
    """Gradient steps on the state that raise log p(target | state) under a noisy classifier.

    Alone, it steers the unconditional model. It can be given twice, and on top of cfg.
    """

    name = "classifier"
    scale: float = option(4.0, "multiplies the gradient; 0 is off")
    gain: float = option(20.0, "multiplies the scale; with both at 1, a step is Bayes' rule", low=0)
    path: str = option("builtin", "a folder from train-classifier")
    target: str | None = option(None, "its own target, in place of the text's")
    updates: int = option(1, "gradient steps after each denoising step", low=1, high=100)
    tie: float = option(0.0, "pull toward the step's mean", low=0, high=1)

    def start(self, run: Run) -> None:
        run.withhold_label()
        self.network = load_classifier(self.path, run.model)
        self.fixed = None if self.target is None else self.network.condition(self.target)
        ours, theirs = ([x.casefold() for x in y.labels] for y in (self.network, run.model))
        if self.fixed is None and sorted(ours) != sorted(theirs):
            labels = ", ".join(self.network.labels)
            raise GuidekitError(f"its labels are not the model's; give target=, one of {labels}")
        order = [theirs.index(label) for label in ours if label in theirs]
        self.order = torch.tensor(order, device=run.model.device)

    def edit_state(self, step: Step, state: Tensor, move: Move) -> Tensor | None:
        strength = self.gain * self.scale
        if step.last or not step.weight * strength:
            return None
        target = step.condition[:, self.order] if self.fixed is None else self.fixed
        for _ in range(self.updates):
            with torch.enable_grad():
                x = state.detach().requires_grad_()
                fit = target * self.network.log_probabilities(x, step.next_level)
                (gradient,) = torch.autograd.grad(fit.sum(), x)
            step.count_pass("classifier")
            pull = strength * move.variance * gradient - self.tie * (state - move.mean)
            state = state + step.weight * pull / self.updates
        return state


def guidance_methods() -> list[type[Guidance]]:
    return [ClassifierGuidance]
