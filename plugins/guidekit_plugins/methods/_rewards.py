"""The one reward of `best-of`, `particles` and `reward`: a judge's log-odds of the target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from guidekit import Judge, Run, Step, load_judge
from guidekit_plugins.methods._targets import JudgeTarget


def steering_judge(run: Run, own: str | None) -> Judge:
    """The method's own, or else the run's, or else the built-in one."""
    if run.judge and not own:
        return run.judge
    return load_judge(own or "builtin", device=str(run.model.device))


def rewards(step: Step, wanted: JudgeTarget, rows: Sequence[int], texts: Sequence[str]) -> Tensor:
    """The reward of each text, for the target of its row. The judge reads a text only once."""
    known = step.store.setdefault("rewards", {})
    keys = [(row // step.slots, text) for row, text in zip(rows, texts, strict=True)]
    if new := {key: row for key, row in zip(keys, rows, strict=True) if key not in known}:
        new_rows = list(new.values())
        step.count_pass("judge", new_rows)
        found = wanted.judge.reward([text for _, text in new], wanted.of(step)[new_rows])
        known.update(zip(new, found.tolist(), strict=True))
    return torch.tensor([known[key] for key in keys], device=step.x_t.device)


def row_rewards(step: Step, wanted: JudgeTarget, tokens: Tensor) -> Tensor:
    """The same for each row of (rows, length) tokens."""
    return rewards(step, wanted, range(len(tokens)), step.model.decode(tokens))
