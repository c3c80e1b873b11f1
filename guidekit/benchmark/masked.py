"""Sampling from a masked model, against a sampler that is written in the usual way."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from guidekit.benchmark import masked_baselines, timing
from guidekit.benchmark.timing import Figures, Work
from guidekit.diffusion.masked.order import Order
from guidekit.hooks.guidance import Guidance
from guidekit.hooks.run import Run
from guidekit.hooks.settings import Settings
from guidekit.models.masked.model import MaskedModel
from guidekit.plugin.registry import Registry
from guidekit.sampling.batch import Batch
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import Plan, plans
from guidekit.sampling.requests import Requests
from guidekit.sampling.stream import stream
from guidekit.support.devices import sampling_precision

CONTEXT = "I am furious with them, and they know it."  # 11 tokens
LENGTH, _SCALE, _TEMPERATURE = 16, 2.0, 0.7
_TEXTS = {"cpu": 8, "cuda": 256}
_SHORT = (1, 4)  # texts and length: so little work that the hooks' share is at its largest

Sampler = Callable[[MaskedModel, Run, list[Plan], float], Tensor | None]


def measure(
    model: MaskedModel, stock: MaskedModel, others: Mapping[str, MaskedModel], seconds: float
) -> Figures:
    """`stock` is the model with torch's own layers. `others` holds it in other precisions."""
    device, texts = model.device, _TEXTS[model.device.type]
    contestants = {
        "ours": partial(_work, _streamed, model),
        "plain": partial(_work, masked_baselines.usual, stock),
    }
    for name, other in others.items():
        contestants[name] = partial(_work, _streamed, other, precision=name)
    works = {name: make(texts, LENGTH) for name, make in contestants.items()}
    # On a CPU one run can take a minute, so a short one warms it up.
    warm_ups = [make(*_SHORT) for make in contestants.values()] if device.type == "cpu" else None
    speed = timing.rates(works, seconds, device, warm_ups)

    loops = {
        "hooks": _work(_one_batch, model, *_SHORT),
        "by hand": _work(masked_baselines.by_hand, model, *_SHORT),
    }
    speed |= timing.rates(loops, 2 * seconds, device)
    return {
        "precision": sampling_precision(device, "auto"),
        "tokens_per_second": speed["ours"],
        "times_the_baseline": speed["ours"] / speed["plain"],
        **{f"times_the_baseline_in_{name}": speed[name] / speed["plain"] for name in others},
        "hooks_over_hand_written": speed["by hand"] / speed["hooks"],
    }


def planned(model: MaskedModel, settings: Settings) -> tuple[Run, list[Plan]]:
    """A run of `cfg` by confidence, and its texts' plans."""
    registry = Registry()
    cfg = registry.create("cfg", Guidance, "masked", scale=_SCALE)
    run = Run(model, settings, [cfg], order=registry.create("confidence", Order), has_context=True)
    return run, list(plans(run, Requests(model, settings)))


def _work(
    sampler: Sampler, model: MaskedModel, texts: int, length: int, precision: str = "auto"
) -> Work:
    settings = Settings(
        n=texts,
        length=length,
        steps=length,
        context=CONTEXT,
        temperature=_TEMPERATURE,
        precision=precision,
    )
    run, batch = planned(model, settings)

    def once() -> float:
        sampler(model, run, batch, _SCALE)
        return texts * length

    return once


def _streamed(model: MaskedModel, run: Run, batch: list[Plan], scale: float) -> None:
    """As `sample` runs them: in batches of its own choice, and decoded."""
    list(stream(run, iter(batch), {}))


def _one_batch(model: MaskedModel, run: Run, batch: list[Plan], scale: float) -> Tensor:
    return denoise(Batch(run, batch))
