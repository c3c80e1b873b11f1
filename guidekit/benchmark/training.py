"""Training steps of the continuous model, against the device's ceiling and a plain baseline."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, product, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from guidekit.benchmark import baselines, operations, timing, untrained
from guidekit.benchmark.timing import Figures, Work
from guidekit.data.corpus import Corpus, Split, write_splits
from guidekit.models.model import Model
from guidekit.support.devices import has_fast_int8
from guidekit.training import batch_sizing, presets
from guidekit.training.config import TrainConfig
from guidekit.training.denoiser import DenoiserTask
from guidekit.training.loop import Trainer
from guidekit.training.workspace import Workspace, open_workspace

# Five sentences to a story, of lengths like those of ROCStories.
_LENGTHS = (8, 10, 12, 13, 15, 58)
_ROWS = {"cpu": 4096, "cuda": 8192}  # of each length, which is enough for the largest batch


def measure(
    recipe: presets.Recipe, bundled: Model, device: str, seconds: float, *, fill: bool
) -> Figures:
    """With `fill`, a GPU gets the batches that `fill_gpu` would choose for a large corpus."""
    config = recipe.training
    with tempfile.TemporaryDirectory() as scratch:
        rows = _ROWS[bundled.device.type]
        corpus = _corpus(Path(scratch), recipe.data.vocabulary, bundled.labels, rows)
        with open_workspace(Path(scratch, "run"), DenoiserTask.kind, False, device) as workspace:
            batches = _filling(recipe, bundled, workspace) if fill else {}
            new_trainer = partial(_trainer, recipe, bundled, corpus, workspace, **batches)
            trainer = new_trainer()
            works: dict[str, Work] = {
                "ours": partial(_step, trainer),
                "plain": _baseline(recipe, corpus, trainer.device),
                "ceiling": timing.ceiling(trainer.device, trainer.bf16, seconds),
            }
            if config.compile and has_fast_int8(trainer.device):
                works["int8"] = partial(_step, new_trainer(precision="int8"))
            # A step is long, and steps differ in their lengths and their self-conditioning.
            speed = timing.rates(works, 4 * seconds, trainer.device)

    each = operations.training(
        recipe.model,
        recipe.data.vocabulary,
        np.average(_LENGTHS, weights=_LENGTHS),
        config.self_conditioning,
        config.freeze_embeddings,
    )
    gain = {"gain_in_int8": speed["int8"] / speed["ours"]} if "int8" in speed else {}
    return timing.against(speed, each, trainer.bf16) | gain


def _filling(recipe: presets.Recipe, bundled: Model, workspace: Workspace) -> dict[str, Any]:
    memory = batch_sizing.gpu_memory(workspace.accelerator)
    if memory is None:
        return {}
    fitting = batch_sizing.fitting_tokens(untrained.continuous_model(recipe, bundled), memory)
    return batch_sizing.gpu_batch_options(recipe.training, [], fitting, corpus_tokens=10**9)


def _corpus(folder: Path, vocabulary: int, labels: list[str], rows: int) -> Corpus:
    write_splits(folder, _made_up(vocabulary, len(labels), rows))
    splits = (Split(folder, name, len(labels)) for name in ("train", "validation"))
    return Corpus(folder, labels, "", [], *splits)


def _trainer(
    recipe: presets.Recipe, bundled: Model, corpus: Corpus, workspace: Workspace, **changes: Any
) -> Trainer:
    config = TrainConfig(**recipe.training.values() | changes)
    model = untrained.continuous_model(recipe, bundled)
    model.network.table.requires_grad_(not config.freeze_embeddings)
    task = DenoiserTask(model, corpus, replace(recipe, training=config).sections())
    trainer = Trainer(task, config, workspace)
    if config.compile or config.cuda_graphs:
        _warm_up(trainer, task)
    return trainer


def _baseline(recipe: presets.Recipe, corpus: Corpus, device: torch.device) -> Work:
    sizes = recipe.data.vocabulary, len(corpus.labels), recipe.data.max_length
    plain = baselines.Plain(recipe.model, *sizes).to(device)
    seeds = count()

    def step() -> float:
        tokens, vectors, real = _mixed_batch(corpus, recipe, next(seeds), device)
        plain.train_step(tokens, vectors)
        return real

    return step


def _warm_up(trainer: Trainer, task: DenoiserTask) -> None:
    """A new length or a first pass can need another program or graph, which must not be timed."""
    order, share = trainer.order, task.config.self_conditioning
    shares = [math.ceil(share)]
    if task.config.cuda_graphs:  # each kind of step has a graph, recorded when it comes again
        shares = 2 * [math.floor(share), math.ceil(share)]
    for length, fixed_share in product(_LENGTHS, shares):
        rows = np.flatnonzero(task.corpus.train.lengths == length)
        trainer.order = repeat(rows[: task.config.rows(length)])
        task.config.self_conditioning = fixed_share
        trainer.step()
    trainer.order, task.config.self_conditioning = order, share


def _step(trainer: Trainer) -> float:
    before = trainer.state.position.tokens
    trainer.step()
    return trainer.state.position.tokens - before


def _made_up(
    vocabulary: int, labels: int, rows: int
) -> Iterator[tuple[str, list[int], list[float], int]]:
    rng = np.random.default_rng(0)
    for length in _LENGTHS * rows:
        tokens, vector = rng.integers(vocabulary, size=length), rng.dirichlet(np.ones(labels))
        yield "train", tokens.tolist(), vector.tolist(), int(length == max(_LENGTHS))


def _mixed_batch(
    corpus: Corpus, recipe: presets.Recipe, seed: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """A batch like the original's, of 66 texts of any lengths, and its number of real tokens."""
    generator, rows = torch.Generator().manual_seed(seed), 11 * len(_LENGTHS)
    tokens = torch.randint(recipe.data.vocabulary, (rows, max(_LENGTHS)), generator=generator)
    vectors = torch.tensor(corpus.train.labels[:rows])
    return tokens.to(device), vectors.to(device), 11 * sum(_LENGTHS)
