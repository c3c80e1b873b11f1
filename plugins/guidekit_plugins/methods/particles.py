"""Feynman-Kac steering with the difference potential (Singhal et al., 2501.06848)."""

import torch
from torch import Tensor

from guidekit import (
    Guidance,
    GuidekitError,
    Prediction,
    Run,
    Step,
    load_classifier,
    load_judge,
    option,
)


class Particles(Guidance):
    """Run k rows for each text, resample them by a reward, and keep the best at the end.

    The reward is −MSE to the target, by a classifier or a judge. A subclass may define another.
    """

    name = "particles"
    k: int = option(4, "rows for each text", low=1, high=256)
    scale: float = option(100.0, "multiplies the reward; 0 is off", low=0)
    every: int = option(4, "steps between resamplings; 0 is best-of-k", low=0)
    path: str = option("builtin", "the classifier that scores the rows")
    judge: str | None = option(None, "a judge in its place; measure the result with another")

    def start(self, run: Run) -> None:
        if self.every and not run.settings.eta:
            raise GuidekitError("copies never part at eta 0; raise --eta, or set every=0")
        run.ask_for_rows(self.k)
        self.load(run)

    def load(self, run: Run) -> None:
        model, clean = run.model, run.levels[-1]
        if self.judge:
            judge = self.scorer = load_judge(self.judge, device=str(model.device))
            self.score = lambda tokens: judge.score(model.decode(tokens)).to(model.device)
        else:
            network = self.scorer = load_classifier(self.path, model)  # type: ignore[assignment]
            states = clean.alpha * model.embeddings
            self.score = lambda tokens: network.log_probabilities(states[tokens], clean).exp()
        self.order = self.scorer.places(model.labels, "the model")

    def reward(self, step: Step, tokens: Tensor) -> Tensor:
        """One number for each row of (rows, length) tokens; higher is better."""
        step.count_pass("judge" if self.judge else "classifier")
        return -(self.score(tokens)[:, self.order] - step.condition).square().mean(-1)

    def select(self, step: Step, prediction: Prediction) -> Tensor | None:
        strength = self.scale * step.weight
        awake = step.store["awake"] = step.store.get("awake") or strength > 0
        due = strength and self.every and (step.index + 1) % self.every == 0
        if step.slots == 1 or not (awake if step.last else due):
            return None
        reward = self.reward(step, step.model.nearest(prediction.x0))
        if step.last:
            return reward.view(-1, step.slots).argmax(-1, keepdim=True)
        gain, step.store["reward"] = reward - step.store.get("reward", 0), reward
        weights = (strength * gain).view(-1, step.slots).softmax(-1)
        return resampled(weights, step.uniform("particles", 1)[:: step.slots])


def resampled(weights: Tensor, offset: Tensor) -> Tensor:
    """Systematic resampling: (texts, k) slots from (texts, k) weights and (texts, 1) offsets."""
    k = weights.shape[1]
    points = (offset + torch.arange(k, device=weights.device)) / k
    return torch.searchsorted(weights.cumsum(-1), points).clamp(max=k - 1)


def guidance_methods() -> list[type[Guidance]]:
    return [Particles]
