"""Soft value-based decoding, SVDD (Li et al., 2408.08252)."""

import torch
from torch import Tensor

from guidekit import Branch, Guidance, GuidekitError, Prediction, Run, Step, load_judge, option
from guidekit_plugins.methods._targets import ScorerTarget


class Reward(Guidance):
    """Draw k next states, guess each one's finished text, and choose by a judge's reward.

    It needs no training and no gradient, so the judge may be any classifier or function.
    """

    name = "reward"
    processes = ("continuous", "masked")
    judge_use = "required"
    k: int = option(8, "next states to choose among", low=2, high=256)
    scale: float = option(2.0, "multiplies the reward, which is log-odds; 0 is off", low=0)
    judge: str | None = option(None, "its own judge, in place of --judge")
    target: str | None = option(None, "its own target, in place of the text's")

    def start(self, run: Run) -> None:
        if run.settings.eta == 0 or run.temperature == 0:
            raise GuidekitError("its candidates are all alike at eta 0 or temperature 0")
        run.predict_everywhere()
        self.scorer = run.judge
        if self.judge or not self.scorer:
            self.scorer = load_judge(self.judge or "builtin", device=str(run.model.device))
        self.wanted = ScorerTarget(run, self.scorer.labels, self.target)

    def edit_prediction(self, step: Step, prediction: Prediction) -> None:
        step.store["prediction"] = prediction

    def edit_state(self, step: Step, state: Tensor) -> Tensor | None:
        prediction, strength = step.store.pop("prediction", None), self.scale * step.weight
        if prediction is None or not strength:
            return None
        states = [state, *(step.redraw(prediction, number) for number in range(1, self.k))]
        texts = [self.guess(step, prediction, candidate) for candidate in states]
        rewards = self.rewards(step, list(zip(*texts, strict=True))).to(state.device)

        gumbel = -(-step.uniform("reward", self.k).log()).log()
        chosen = (strength * rewards + gumbel).argmax(-1)
        return torch.stack(states, 1)[torch.arange(len(state)), chosen]

    def guess(self, step: Step, prediction: Prediction, state: Tensor) -> list[str]:
        """Each row's finished text. A noisy state needs a pass, while tokens can be read off."""
        if step.process == "continuous":
            prediction = step.predict(Branch(step.condition), state)
        return step.model.decode(step.tokens(prediction, state))

    def rewards(self, step: Step, candidates: list[tuple[str, ...]]) -> Tensor:
        """(rows, k) rewards. A text is scored once in a batch, and not where it has no rival."""
        assert self.scorer is not None
        known = step.store.setdefault("known", {})
        targets = [tuple(target) for target in self.wanted.of(step).tolist()]
        new = {}
        for row, texts in enumerate(candidates):
            if len(set(texts)) > 1:
                keys = [(step.indices[row // step.slots], text) for text in texts]
                new |= {key: row for key in keys if key not in known}
        if new:
            found = self.scorer.reward(
                [text for _, text in new], torch.tensor([targets[row] for row in new.values()])
            )
            known |= zip(new, found.tolist(), strict=True)
            step.count_pass("judge", rows=list(new.values()))
        return torch.tensor(
            [
                [known.get((step.indices[row // step.slots], text), 0.0) for text in texts]
                for row, texts in enumerate(candidates)
            ]
        )


def guidance_methods() -> list[type[Guidance]]:
    return [Reward]
