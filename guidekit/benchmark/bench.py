"""Measure training and sampling against this device's ceiling and a plain baseline."""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from guidekit.benchmark import baselines, operations
from guidekit.benchmark import scaling as whole_commands
from guidekit.benchmark.timing import Work, ceiling, rates
from guidekit.data.corpus import Corpus, Split, write_splits
from guidekit.evaluation.evaluate import evaluate
from guidekit.models.continuous import ContinuousModel
from guidekit.models.denoiser import Architecture, Denoiser
from guidekit.models.loading import load_model
from guidekit.models.model import Model
from guidekit.models.transformer import compile_blocks
from guidekit.plugin.base import Guidance
from guidekit.plugin.options import Options, option
from guidekit.plugin.registry import Registry
from guidekit.sampling.batch import Batch
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import plans
from guidekit.sampling.requests import Requests
from guidekit.sampling.run import Run
from guidekit.sampling.sample import sample
from guidekit.sampling.settings import Settings
from guidekit.support.devices import has_fast_int8, pick_device, should_compile, uses_bf16
from guidekit.support.terminal import progress
from guidekit.training import presets
from guidekit.training.config import TrainConfig
from guidekit.training.denoiser import DenoiserTask
from guidekit.training.loop import Trainer
from guidekit.training.workspace import open_workspace

# Five sentences to a story, of lengths like those of ROCStories.
_LENGTHS = (8, 10, 12, 13, 15, 58)
_STORY_LENGTH, _SENTENCE_LENGTH, _SAMPLING_STEPS, _SCALE = 58, 12, 2, 3.0
_QUALITY_STEPS = (200, 64, 32, 16, 8)
Figures = dict[str, Any]


class _Limits(Options):
    seconds: float = option(5.0, "least time for each measurement", low=0, high=600)


def bench(
    *,
    preset: str = "small",
    seconds: float = 5.0,
    compile: bool = False,
    scaling: bool = False,
    quality: bool = False,
    device: str = "auto",
) -> dict[str, Figures]:
    """Figures by section, for an untrained model of a preset's size on made-up tokens."""
    seconds, place = _Limits(seconds=seconds).seconds, pick_device(device)
    compile = should_compile(place, compile or None)
    recipe = presets.merged(
        "bench", Architecture, presets.preset_sections(preset), {"training": {"compile": compile}}
    )
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else "cpu"
    bundled = load_model(device=device)
    sections = {
        "training": lambda: _training(recipe, bundled, device, seconds),
        "sampling": lambda: _sampling(recipe, bundled, seconds),
        "memory": lambda: {"peak_megabytes": _peak_bytes(place) / 2**20},
    }
    if scaling:
        sections["over_importing_torch"] = whole_commands.start_up
        sections["at_ten_times_the_size"] = lambda: whole_commands.growth(device)
    if quality:
        sections["by_steps"] = lambda: _by_steps(bundled)
    about = {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}
    results = {"run": about | {"preset": preset, "compiled": compile}}
    with progress("Measuring", len(sections)) as advance:
        for section, measure in sections.items():
            advance(0, section)
            results[section] = measure()
            advance()
    return results


def _sizes(recipe: presets.Recipe, bundled: Model) -> tuple[Any, int, int, int]:
    return recipe.model, recipe.data.vocabulary, len(bundled.labels), recipe.data.max_length


def _model(network: Denoiser, bundled: Model) -> Model:
    return ContinuousModel(
        "bench", network, bundled.tokenizer, bundled.labels, bundled.statistics, True
    )


def _training(recipe: presets.Recipe, bundled: Model, device: str, seconds: float) -> Figures:
    config, labels = recipe.training, bundled.labels
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_splits(folder, _made_up(recipe.data.vocabulary, len(labels)))
        splits = (Split(folder, name, len(labels)) for name in ("train", "validation"))
        corpus = Corpus(folder, labels, "", [], *splits)
        with open_workspace(folder / "run", DenoiserTask.kind, False, device) as workspace:

            def new_trainer(**changes: Any) -> Trainer:
                network = Denoiser(*_sizes(recipe, bundled))
                network.table.requires_grad_(not config.freeze_embeddings)
                task = DenoiserTask(_model(network, bundled), corpus, recipe.sections())
                trainer = Trainer(task, TrainConfig(**config.values() | changes), workspace)
                if config.compile:
                    _compile_for_each_length(trainer, task)
                return trainer

            trainer = new_trainer()
            plain = baselines.Plain(*_sizes(recipe, bundled)).to(trainer.device)
            mixed = (_mixed_batch(corpus, recipe, seed, trainer.device) for seed in count())

            def baseline() -> float:
                tokens, vectors, real = next(mixed)
                plain.train_step(tokens, vectors)
                return real

            works: dict[str, Work] = {"ours": partial(_step, trainer), "plain": baseline}
            works["ceiling"] = ceiling(trainer.device, trainer.bf16, seconds)
            if config.compile and has_fast_int8(trainer.device):
                works["int8"] = partial(_step, new_trainer(precision="int8"))
            # A step is long, and steps differ in their lengths and their self-conditioning.
            speed = rates(works, 4 * seconds, trainer.device)
    length = np.average(_LENGTHS, weights=_LENGTHS)
    each = operations.training(
        recipe.model,
        recipe.data.vocabulary,
        length,
        config.self_conditioning,
        config.freeze_embeddings,
    )
    gain = {"gain_in_int8": speed["int8"] / speed["ours"]} if "int8" in speed else {}
    return _against(speed, each, trainer.bf16) | gain


def _compile_for_each_length(trainer: Trainer, task: DenoiserTask) -> None:
    """A new length or a first pass can need another program, which must not be timed."""
    order, share = trainer.order, task.config.self_conditioning
    task.config.self_conditioning = math.ceil(share)
    for length in _LENGTHS:
        rows = np.flatnonzero(task.corpus.train.lengths == length)
        trainer.order = repeat(rows[: task.config.rows(length)])
        trainer.step()
    trainer.order, task.config.self_conditioning = order, share


def _step(trainer: Trainer) -> float:
    before = trainer.state.position.tokens
    trainer.step()
    return trainer.state.position.tokens - before


def _made_up(vocabulary: int, labels: int) -> Iterator[tuple[str, list[int], list[float], int]]:
    rng = np.random.default_rng(0)
    for length in _LENGTHS * 4096:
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


def _sampling(recipe: presets.Recipe, bundled: Model, seconds: float) -> Figures:
    device, labels = bundled.device, bundled.labels
    network = Denoiser(*_sizes(recipe, bundled)).to(device)
    model = _model(network.eval().requires_grad_(False), bundled)
    if recipe.training.compile:
        compile_blocks(network)
    plain = baselines.Plain(*_sizes(recipe, bundled)).to(device).eval()

    def work(scale: float, rows: int, length: int, by_hand: bool = False) -> Work:
        settings = Settings(n=rows, length=length, steps=_SAMPLING_STEPS)
        run = Run(model, settings, [Registry().create("cfg", Guidance, scale=scale)])
        batch = list(plans(run, Requests(model, settings)))

        def once() -> float:
            baselines.by_hand(run, batch, scale) if by_hand else denoise(Batch(run, batch))
            return rows * length * _SAMPLING_STEPS

        return once

    rows = 64 if device.type == "cpu" else 1024

    def baseline() -> float:
        plain.sample(torch.rand(rows, len(labels), device=device), _SAMPLING_STEPS)
        return rows * _STORY_LENGTH * _SAMPLING_STEPS

    bf16 = uses_bf16(device, "auto")
    works = {
        "ours": work(_SCALE, rows, _STORY_LENGTH),
        "conditional": work(1, rows, _STORY_LENGTH),
        "plain": baseline,
        "sentences": work(_SCALE, rows, _SENTENCE_LENGTH),
        "ceiling": ceiling(device, bf16, seconds),
    }
    speed = rates(works, 2 * seconds, device)
    # These two are nearly equal, so they alternate with nothing between them, and for longer.
    loops = {
        "hooks": work(_SCALE, 64, _SENTENCE_LENGTH),
        "by hand": work(_SCALE, 64, _SENTENCE_LENGTH, by_hand=True),
    }
    speed |= rates(loops, 3 * seconds, device)
    sentences = speed["sentences"] / _SENTENCE_LENGTH
    each = operations.forward(recipe.model, recipe.data.vocabulary, _STORY_LENGTH, branches=2)
    return _against(speed, each, bf16) | {
        "times_the_baseline_on_sentences": sentences / (speed["plain"] / _STORY_LENGTH),
        "cfg_over_conditioning": speed["conditional"] / speed["ours"],
        "hooks_over_hand_written": speed["by hand"] / speed["hooks"],
    }


def _against(speed: dict[str, float], each: float, bf16: bool) -> Figures:
    return {
        "precision": "bf16" if bf16 else "fp32",
        "ceiling_gflops": speed["ceiling"] / 1e9,
        "tokens_per_second": speed["ours"],
        "mflop_per_token": float(each) / 1e6,
        "share_of_ceiling": float(speed["ours"] * each / speed["ceiling"]),
        "times_the_baseline": speed["ours"] / speed["plain"],
    }


def _by_steps(model: Model) -> Figures:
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


def _peak_bytes(device: torch.device) -> int:
    """Of the whole benchmark, with its baseline."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
