"""Presets, and the recipe that a preset, a config file and flags make together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from guidekit.data.preparing import CorpusOptions
from guidekit.plugin.options import Options
from guidekit.support import files
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.training.config import TrainConfig

Sections = dict[str, dict[str, Any]]
Kind = TypeVar("Kind", bound=Options)
SECTIONS = ("data", "model", "training")

# `small` is the options' defaults, and each other preset lists where it differs.
PRESETS: dict[str, Sections] = {
    "tiny": {
        "data": {"vocabulary": 1024},
        "model": {"width": 64, "layers": 2, "heads": 2, "embedding": 32, "condition_width": 64},
        "training": {"steps": 600, "batch_tokens": 512, "learning_rate": 5e-3, "save_every": 200},
    },
    "small": {
        "training": {"accumulate": 8},
    },
    "base": {
        "data": {"vocabulary": 8192, "max_length": 128},
        "model": {"width": 512, "layers": 12, "heads": 8, "mlp": 4, "condition_width": 512},
        "training": {
            "steps": 50_000,
            "batch_tokens": 32_768,
            "learning_rate": 1e-3,
            "muon_rate": 5e-3,
            "weight_decay": 0.05,
            "warmup": 500,
            "save_every": 2000,
        },
    },
    "paper": {
        "data": {"vocabulary": 11_043, "max_length": 64},
        "model": {
            "width": 768,
            "layers": 12,
            "heads": 12,
            "mlp": 4,
            "embedding": 128,
            "predicts": "x0",
            "noise": "sqrt",
            "condition_at": "input",
            "condition_width": 512,
        },
        "training": {
            "steps": 400_000,
            "batch_rows": 64,
            "batch_tokens": 4096,
            "optimiser": "adamw",
            "learning_rate": 1e-4,
            "weight_decay": 0,
            "warmup": 0,
            "decay": 1,
            "ema": 0.9999,
            "self_conditioning": 0,
            "infill": 0,
            "save_every": 5000,
        },
    },
}
FIXED_BATCHES = ("paper",)  # the study's own; `fill_gpu` grows every other preset's
# With --init. Full rates would undo much of what the model knows.
FINE_TUNE: Sections = {
    "training": {
        "steps": 1000,
        "accumulate": 1,
        "learning_rate": 1e-3,
        "muon_rate": 3e-3,
        "decay": 0.5,
    }
}
# For an adapter on a pretrained network.
ADAPTER: Sections = {
    "training": {
        "steps": 1000,
        "batch_tokens": 512,
        "optimiser": "adamw",
        "learning_rate": 1e-3,
        "warmup": 20,
        "decay": 0.6,
        "ema": 0.99,
        "focus": 0.5,
        "save_every": 200,
    }
}
BLOCK_ADAPTER: Sections = {"training": {"batch_tokens": 256, "learning_rate": 1.5e-3, "focus": 0}}


@dataclass(frozen=True)
class Recipe:
    data: CorpusOptions
    model: Any  # the options of the kind of model
    training: TrainConfig

    def sections(self) -> Sections:
        return {name: getattr(self, name).values() for name in SECTIONS}


def preset_sections(name: str, shape_class: type[Options] | None = None) -> Sections:
    """With `shape_class`, the `[model]` options that it lacks are left out."""
    if name not in PRESETS:
        raise GuidekitError(f"no preset {brief(name)}; presets: {listing(PRESETS)}")
    if shape_class is None:
        return PRESETS[name]
    known = shape_class.describe()
    shape = {key: value for key, value in PRESETS[name].get("model", {}).items() if key in known}
    return PRESETS[name] | {"model": shape}


def stacked(*layers: Mapping[str, Any]) -> Sections:
    """Several layers of sections as one. The later win, and empty sections are left out."""
    sections: Sections = {}
    for layer in layers:
        for name in SECTIONS:
            if layer.get(name):
                sections[name] = sections.get(name, {}) | dict(layer[name])
    return sections


def config_sections(
    config: files.PathLike | Mapping[str, Any] | None, names: Sequence[str] = SECTIONS
) -> tuple[Sections, str]:
    """The tables of a TOML file or a mapping, and its name for error messages."""
    if config is None or isinstance(config, Mapping):
        sections, where = dict(config or {}), "config"
    else:
        sections, where = files.read_toml(config), str(config)
    for name, table in sections.items():
        if name not in names or not isinstance(table, Mapping):
            tables = listing(f"[{name}]" for name in names)
            raise GuidekitError(f"{where}: {brief(name)} is not one of the tables {tables}")
    return sections, where


def section(kind: type[Kind], name: str, where: str, layers: Sequence[Mapping[str, Any]]) -> Kind:
    """One section's options from several layers, of which the later win."""
    return kind.create(stacked(*layers).get(name, {}), f"{where} [{name}]")


def merged(where: str, shape_class: type[Options], *layers: Mapping[str, Any]) -> Recipe:
    return Recipe(
        section(CorpusOptions, "data", where, layers),
        section(shape_class, "model", where, layers),
        section(TrainConfig, "training", where, layers),
    )
