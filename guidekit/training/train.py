"""Train a diffusion language model: from a preset, from another model, or on from a checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from guidekit.data.reading import Sources
from guidekit.models.denoiser import Denoiser
from guidekit.models.folder import load_model, read_tokenizer
from guidekit.models.model import Model
from guidekit.support.errors import GuidekitError
from guidekit.support.files import PathLike
from guidekit.training import presets
from guidekit.training.config import RunLimits, TrainConfig
from guidekit.training.denoiser import DenoiserTask
from guidekit.training.loop import Trainer, TrainResult
from guidekit.training.starting import start_fresh, start_from
from guidekit.training.workspace import open_workspace

_log = logging.getLogger(__name__)


def train(
    data: Sources,
    output: PathLike,
    *,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    init: PathLike | None = None,
    freeze_embeddings: bool = False,
    batch_tokens: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    max_minutes: float | None = None,
    resume: bool = False,
    device: str = "auto",
) -> TrainResult:
    """Train on labelled files or a prepared corpus. `output` becomes a model folder.

    `config` overrides the preset, which is `small` unless given. With `init`, the tokenizer, the
    architecture and the first weights are that model's, and without a preset the run is short and
    gentle. A resumed run keeps its recipe, but for the `[training]` options that are given again.
    """
    limits = RunLimits(steps=steps, seed=seed, max_minutes=max_minutes)
    given = {"freeze_embeddings": freeze_embeddings or None, "batch_tokens": batch_tokens}
    flags = limits.overrides() | {name: value for name, value in given.items() if value is not None}
    TrainConfig.create(flags, "train")
    fine_tune = preset is None and init is not None
    base = presets.FINE_TUNE if fine_tune else presets.preset_sections(preset or "small")
    sections, where = presets.config_sections(config)
    with open_workspace(output, DenoiserTask.kind, resume, device) as workspace:
        saved, preset = workspace.saved, workspace.kept("preset", preset) or "small"
        old = load_model(init, device="cpu") if init is not None and not saved else None
        recipe = presets.merged(
            where, base, _sections_of(old), saved, sections, {"training": flags}
        )
        if saved:
            _check_kept(recipe, saved, "--resume", {"training": {"freeze_embeddings", "seed"}})
        _check_kept(recipe, _sections_of(old), "--init", {}, free="condition_at")
        corpus = workspace.corpus(data, recipe.data, old.tokenizer if old else None)
        if "data" in sections and not corpus.folder.is_relative_to(workspace.folder):
            _log.warning(
                "%s is prepared already, so [data] in %s is not used", corpus.folder, where
            )
        tokenizer, options = read_tokenizer(corpus.folder), recipe.training
        longest = corpus.longest
        max_length = saved["max_length"] if saved else old.max_length if old else None
        max_length = max_length or max(recipe.data.max_length, longest)
        corpus.check_fits(max_length)
        torch.manual_seed(options.seed)
        network = Denoiser(recipe.model, tokenizer.get_vocab_size(), len(corpus.labels), max_length)
        if old:
            start_from(network, corpus.labels, old.network, old.labels)
        elif not saved:
            start_fresh(network, corpus, tokenizer, options.embeddings_from)
        network.table.requires_grad_(not options.freeze_embeddings)
        record = {"preset": preset, "corpus": corpus.fingerprint, "max_length": max_length}
        task = DenoiserTask(network, tokenizer, corpus, record | recipe.sections())
        return Trainer(task, options, workspace).run(limits.max_minutes)


def _sections_of(model: Model | None) -> presets.Sections:
    if model is None:
        return {}
    return {"model": model.network.shape.values(), "data": {"max_length": model.max_length}}


def _check_kept(
    recipe: presets.Recipe,
    before: Mapping[str, Any],
    flag: str,
    only: Mapping[str, set[str]],
    free: str = "",
) -> None:
    for section, values in recipe.sections().items():
        for key, old in before.get(section, {}).items():
            if key in only.get(section, {key}) and key != free and values[key] != old:
                raise GuidekitError(f"{flag} cannot change {key}, which is {old!r}")
