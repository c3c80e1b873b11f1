"""The README.md that a trained folder gets."""

import json
from typing import Any

from guidekit.training.task import Task


def card(task: Task, summary: dict[str, Any], usage: str) -> str:
    """What was trained, on how much, and with which options."""
    parameters = sum(p.numel() for p in task.network.parameters() if p.requires_grad)
    loss = summary["validation_loss"]
    lines = [
        f"# A guidekit {task.kind}",
        "",
        f"    {usage}",
        "",
        f"    labels           {json.dumps(task.corpus.labels, ensure_ascii=False)}",
        f"    trained weights  {parameters:,}",
        f"    training rows    {len(task.corpus.train):,}",
        f"    steps            {summary['step']:,}",
        f"    tokens seen      {summary['tokens']:,}",
        f"    minutes          {summary['seconds'] / 60:.1f}",
        f"    validation loss  {'not measured' if loss is None else format(loss, '.4f')}",
        *(f"    {name}  {value:.3f}" for name, value in summary["report"].items()),
        "",
        "## Recipe",
    ]
    for section, values in task.recipe.items():
        if isinstance(values, dict):
            lines += ["", f"    [{section}]"]
            lines += [
                f"    {key} = {json.dumps(value)}"
                for key, value in values.items()
                if value is not None
            ]
    return "\n".join(lines) + "\n"
