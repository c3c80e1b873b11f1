"""What an adapter's training gains from a frozen base in int8."""

import torch

from guidekit.benchmark import timing
from guidekit.benchmark.timing import Figures, Work
from guidekit.diffusion.processes import PROCESSES
from guidekit.diffusion.randomness import Randomness
from guidekit.models.hub.adapter import AdapterModel, AdapterShape
from guidekit.models.hub.model import HubModel
from guidekit.support.allocator import keep_freed_memory
from guidekit.training.config import TrainConfig
from guidekit.training.frozen_int8 import use_frozen_int8

_BATCH = (16, 32)  # rows and length: the 512 tokens of an adapter's step
_LABELS = ["first", "second"]


def measure(base: HubModel, seconds: float) -> Figures:
    """The forward and backward pass of a new adapter on that network."""
    keep_freed_memory()
    exact, rounded = _new_adapter(base), _new_adapter(base)
    use_frozen_int8(rounded.network.blocks, base.device)
    works = {"ours": _gradients(exact), "int8": _gradients(rounded)}
    speed = timing.rates(works, 4 * seconds, base.device)
    return {"tokens_per_second": speed["ours"], "gain_in_int8": speed["int8"] / speed["ours"]}


def _new_adapter(base: HubModel) -> AdapterModel:
    model = AdapterModel.load(base.origin, base.device, torch.float32)
    model.attach(AdapterShape(), _LABELS, {})
    model.network.train()
    return model


def _gradients(model: AdapterModel) -> Work:
    tokens = torch.randint(model.x0_size, _BATCH, device=model.device)
    labels = torch.rand(len(tokens), len(_LABELS), device=model.device)

    def once() -> float:
        same_masks = Randomness(model.device, 0)
        PROCESSES[model.process].loss(
            model, tokens, labels, same_masks, TrainConfig()
        ).mean().backward()
        return tokens.numel()

    return once
