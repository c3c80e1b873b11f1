"""Feynman-Kac steering with the difference potential (Singhal et al., 2501.06848)."""

from typing import Any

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
from guidekit_plugins.methods._targets import JudgeTarget, ScorerTarget


class Particles(Guidance):
    """Run k rows for each text, resample them by a reward, and keep the best at the end.

    The reward is −MSE over the labels that the target names, by a classifier or a judge.
    A subclass may define another.
    """

    name = "particles"
    processes = ("continuous", "masked", "uniform")
    judge_use = "optional"
    k: int = option(4, "rows for each text", low=1, high=256)
    scale: float = option(100.0, "multiplies the reward; 0 is off", low=0)
    every: int = option(4, "steps between resamplings; 0 is best-of-k", low=0)
    path: str = option("builtin", "the classifier that scores the rows")
    judge: str | None = option(None, "a judge in its place; --judge unless given")
    target: str | None = option(None, "its own target, in place of the text's")

    def start(self, run: Run) -> None:
        if self.k > 1 and run.greedy:
            raise GuidekitError("its rows are all alike with greedy draws, as at temperature 0")
        if self.every and run.settings.eta == 0:
            raise GuidekitError("copies never part at eta 0; raise --eta, or set every=0")
        run.ask_for_rows(self.k)
        run.predict_block()
        self.load(run)

    def load(self, run: Run) -> None:
        judge = load_judge(self.judge, device=str(run.model.device)) if self.judge else run.judge
        self.by_judge = judge is not None
        self.scorer: Any = judge or load_classifier(self.path, run.model)
        self.wanted: JudgeTarget | ScorerTarget
        if judge is None:
            self.wanted = ScorerTarget(run, self.scorer.labels, self.target)
        else:
            self.wanted = JudgeTarget(run, judge, self.target)
            if self.judge and not judge.exhaustive:
                self.revision = 2

    def reward(self, step: Step, tokens: Tensor) -> Tensor:
        """One number for each row of (rows, length) tokens; higher is better."""
        step.count_pass("judge" if self.by_judge else "classifier")
        targets = self.wanted.of(step)
        if not self.by_judge:
            scores = self.scorer.clean_log_probabilities(tokens).exp()
        elif self.scorer.kind == "reward":
            return self.scorer.reward(step.model.decode(tokens), targets).to(tokens.device)
        else:
            scores = self.scorer.score(step.model.decode(tokens))
        return -(scores - targets).square().nanmean(-1).to(tokens.device)

    def select(self, step: Step, prediction: Prediction, state: Tensor) -> Tensor | None:
        strength = self.scale * step.weight
        has_acted = step.store["has_acted"] = step.store.get("has_acted") or strength > 0
        due = strength and self.every and (step.index + 1) % self.every == 0
        if step.slots == 1 or not (has_acted if step.last else due):
            return None
        reward = self.reward(step, step.tokens(prediction, state))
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
