"""Choose batches that fill a GPU. The presets' own are sized for a CPU, and leave a GPU waiting."""

import math
from collections.abc import Collection
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from guidekit.models.model import Model
from guidekit.training.config import TrainConfig

_BATCH_OPTIONS = {"batch_tokens", "batch_rows", "accumulate"}
_MOST_TOKENS, _MOST_ROWS = 98_304, 8192  # the bundled model's, on an H100
_LEAST_STEPS_AN_EPOCH = 64
_MOST_EPOCHS = 50  # about the bundled model's

# Estimates of memory, in bytes. They leave room for fp32, and for blocks that are not compiled.
_FOR_A_TRAINED_WEIGHT = 16  # its gradient, two moments and its average
_FOR_A_FEATURE = 6  # of one token, at a linear layer's input or output
_FOR_A_LOGIT = 16
_USABLE_SHARE = 0.6


def gpu_memory(accelerator: Accelerator) -> int | None:
    """The bytes of the run's smallest GPU, so that all processes choose alike. None on a CPU."""
    if accelerator.device.type != "cuda":
        return None
    own = torch.cuda.get_device_properties(accelerator.device).total_memory
    return int(accelerator.gather(torch.tensor([own], device=accelerator.device)).min())


def fitting_tokens(model: Model, memory: int) -> int:
    """About the most tokens in a training batch that this many bytes hold."""
    weights = list(model.network.parameters())
    held = sum(w.nbytes + w.requires_grad * _FOR_A_TRAINED_WEIGHT * w.numel() for w in weights)
    layers = [module for module in model.network.modules() if isinstance(module, nn.Linear)]
    features = sum(layer.in_features + layer.out_features for layer in layers)
    for_a_token = _FOR_A_FEATURE * features + _FOR_A_LOGIT * len(model.embeddings)
    return max(1, int(_USABLE_SHARE * (memory - held) / for_a_token))


def gpu_batch_options(
    preset: TrainConfig, given: Collection[str], fitting: int, corpus_tokens: int
) -> dict[str, Any]:
    """The options that change. `given` names the user's own, and the tokens are one process's.

    A step never has fewer tokens than the preset's. It grows only as far as the corpus allows, and
    the run is then shortened if it would go over the corpus many times.
    """
    if _BATCH_OPTIONS.intersection(given):
        return {}
    least = preset.batch_tokens * preset.accumulate
    most = min(_MOST_TOKENS, fitting, corpus_tokens // _LEAST_STEPS_AN_EPOCH)
    in_a_step = max(least, most)
    accumulate = math.ceil(in_a_step / fitting)
    options = {
        "batch_tokens": in_a_step // accumulate,
        "batch_rows": _MOST_ROWS,
        "accumulate": accumulate,
    }
    if "steps" not in given:
        in_the_run = max(preset.steps * least, _MOST_EPOCHS * corpus_tokens)
        options["steps"] = min(preset.steps, in_the_run // in_a_step)
    return options
