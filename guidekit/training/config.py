"""The options of the training loop, whatever it trains."""

from typing import Literal

import torch

from guidekit.plugin.options import Options, option
from guidekit.support.devices import Precision, uses_bf16


class TrainConfig(Options):
    steps: int = option(20_000, "optimiser steps in all", low=1, high=100_000_000)
    seed: int = option(0, "seed of weights, order and noise", low=0, high=2**63 - 1)
    batch_tokens: int = option(1024, "most tokens in a batch", low=1, high=2**22)
    batch_rows: int = option(4096, "most texts in a batch", low=1, high=2**20)
    accumulate: int = option(1, "batches per step and process", low=1, high=4096)
    optimiser: Literal["muon", "adamw"] = option("muon", "for the blocks' matrices")
    learning_rate: float = option(2.5e-3, "AdamW's rate", low=0, high=10)
    muon_rate: float = option(0.01, "Muon's rate", low=0, high=10)
    weight_decay: float = option(0.01, "decay of the blocks' matrices", low=0, high=10)
    dropout: float = option(0.0, "share of each block's output that is dropped", low=0, high=0.9)
    warmup: int = option(50, "steps over which the rate rises", low=0)
    decay: float = option(0.2, "last share of the steps, over which it falls to 0", low=0, high=1)
    ema: float = option(0.998, "decay of the average that is saved as the model", low=0, high=1)
    sentence_weight: float = option(
        1.0, "how often sentences come, beside stories", low=0.01, high=100
    )
    balance: float = option(0.0, "0 keeps the labels' shares, and 1 evens them", low=0, high=1)
    clarity: float = option(
        0.0, "power of its top label's weight by which a row comes more often", low=0, high=8
    )
    focus: float = option(
        0.0, "0 trains on all levels alike; more favours middle noise, or many masks", low=0, high=1
    )
    condition_dropout: float = option(0.15, "share of rows with no label", low=0, high=1)
    self_conditioning: float = option(0.33, "share of batches with a first pass", low=0, high=1)
    infill: float = option(0.1, "share of rows with some tokens left clean", low=0, high=1)
    embeddings_from: str = option("", "a pretrained model whose token table starts ours")
    freeze_embeddings: bool = option(False, "keep the embedding table as it starts")
    save_every: int = option(500, "steps between validations and checkpoints", low=1)
    precision: Literal[Precision, "int8"] = option("auto", "auto is bf16 where that is faster")
    compile: bool | None = option(None, "use torch.compile; on a GPU it is on unless set")
    fill_gpu: bool = option(False, "size a new run's batches by the GPU's memory")
    cuda_graphs: bool = option(False, "compile the transformer, and replay it as CUDA graphs")

    def rate(self, step: int) -> float:
        """The share of the full learning rate at a step, counted from 0."""
        rising = (step + 1) / max(self.warmup, 1)
        falling = (self.steps - step) / max(self.decay * self.steps, 1)
        return min(1.0, rising, falling)

    def uses_bf16(self, device: torch.device) -> bool:
        return self.precision != "int8" and uses_bf16(device, self.precision, training=True)

    def rows(self, length: int) -> int:
        """The most rows in a batch of this length."""
        return max(1, min(self.batch_rows, self.batch_tokens // length))


class RunLimits(Options):
    """The flags that every training command has."""

    steps: int | None = option(None, "optimiser steps in all", low=1, high=100_000_000)
    seed: int | None = option(None, "seed of weights, order and noise", low=0, high=2**63 - 1)
    max_minutes: float | None = option(None, "save and stop after this long", low=0)

    def overrides(self) -> dict[str, int]:
        """The training options that were given."""
        given = {"steps": self.steps, "seed": self.seed}
        return {name: value for name, value in given.items() if value is not None}
