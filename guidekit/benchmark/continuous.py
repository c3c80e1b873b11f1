"""Sampling from a continuous model, against the device's ceiling and a plain baseline."""

import time
from collections.abc import Mapping

import torch

from guidekit.benchmark import baselines, operations, timing
from guidekit.benchmark.timing import Figures, Work
from guidekit.evaluation.evaluate import evaluate
from guidekit.hooks.guidance import Guidance
from guidekit.hooks.run import Run
from guidekit.hooks.settings import Settings
from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.model import Model
from guidekit.plugin.registry import Registry
from guidekit.sampling.batch import Batch
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import plans
from guidekit.sampling.requests import Requests
from guidekit.sampling.sample import sample
from guidekit.support.devices import uses_bf16

_STORY_LENGTH, _SENTENCE_LENGTH, _STEPS, _SCALE = 58, 12, 2, 3.0
_ROWS = {"cpu": 64, "cuda": 1024}
_QUALITY_STEPS = (200, 64, 32, 16, 8)


def measure(model: ContinuousModel, others: Mapping[str, Model], seconds: float) -> Figures:
    """`others` holds the same model in other precisions, by their names."""
    device, bf16 = model.device, uses_bf16(model.device, "auto")
    rows = _ROWS[device.type]
    story, sentence = (min(size, model.max_length) for size in (_STORY_LENGTH, _SENTENCE_LENGTH))
    works = {
        "ours": _sampling(model, rows, story),
        "conditional": _sampling(model, rows, story, scale=1),
        "plain": _baseline(model, rows, story),
        "sentences": _sampling(model, rows, sentence),
        "ceiling": timing.ceiling(device, bf16, seconds),
    }
    works |= {name: _sampling(other, rows, story, precision=name) for name, other in others.items()}
    speed = timing.rates(works, 2 * seconds, device)

    # These two are nearly equal, so they alternate with nothing between them, and for longer.
    loops = {
        "hooks": _sampling(model, 64, sentence),
        "by hand": _sampling(model, 64, sentence, by_hand=True),
    }
    speed |= timing.rates(loops, 3 * seconds, device)

    each = operations.forward(model.network.shape, len(model.embeddings), story, branches=2)
    sentences = speed["sentences"] / sentence
    return {
        **timing.against(speed, each, bf16),
        **{f"times_the_baseline_in_{name}": speed[name] / speed["plain"] for name in others},
        "times_the_baseline_on_sentences": sentences / (speed["plain"] / story),
        "cfg_over_conditioning": speed["conditional"] / speed["ours"],
        "hooks_over_hand_written": speed["by hand"] / speed["hooks"],
    }


def _sampling(
    model: Model,
    rows: int,
    length: int,
    *,
    scale: float = _SCALE,
    precision: str = "auto",
    by_hand: bool = False,
) -> Work:
    settings = Settings(n=rows, length=length, steps=_STEPS, precision=precision)
    run = Run(model, settings, [Registry().create("cfg", Guidance, scale=scale)])
    batch = list(plans(run, Requests(model, settings)))

    def once() -> float:
        if by_hand:
            baselines.by_hand(run, batch, scale)
        else:
            denoise(Batch(run, batch))
        return rows * length * _STEPS

    return once


def _baseline(model: ContinuousModel, rows: int, length: int) -> Work:
    labels = len(model.labels)
    plain = baselines.Plain(model.network.shape, len(model.embeddings), labels, model.max_length)
    plain.to(model.device).eval()

    def once() -> float:
        plain.sample(torch.rand(rows, labels, device=model.device), _STEPS)
        return rows * length * _STEPS

    return once


def by_steps(model: Model) -> Figures:
    """The gain from fewer steps than the original's 200, beside what it does to the texts."""
    figures, seconds = {}, []
    for steps in _QUALITY_STEPS:
        started = time.perf_counter()
        samples = list(sample(model=model, schedule="stepped", n=128, steps=steps))
        seconds.append(time.perf_counter() - started)
        scores = evaluate(samples, device=str(model.device))
        figures[f"{steps}_steps_gain"] = seconds[0] / seconds[-1]
        figures |= {f"{steps}_steps_{name}": scores[name] for name in scores["intervals"]}
    return figures
