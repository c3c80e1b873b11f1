"""Weights on disk: safetensors in fp16."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from guidekit.support.errors import GuidekitError
from guidekit.support.files import replacing
from guidekit.support.formats import parsing

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
CARD = "README.md"
ASSETS = Path(__file__).parents[2] / "assets"
Network = TypeVar("Network", bound=nn.Module)


def save_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    halved = {name: value.detach().cpu().half().contiguous() for name, value in weights.items()}
    with replacing(folder / WEIGHTS) as scratch:
        scratch.write_bytes(save(halved))


def load_weights(folder: Path) -> dict[str, Tensor]:
    """The folder's weights, in fp32 on the CPU."""
    with parsing(folder / WEIGHTS):
        weights = {name: value.float() for name, value in load_file(folder / WEIGHTS).items()}
    if not all(value.sum().isfinite() for value in weights.values()):
        raise GuidekitError(f"{folder / WEIGHTS} is damaged: it holds NaN or infinity")
    return weights


def load_network(build: Callable[[], Network], folder: Path) -> Network:
    """The network that `build` makes, with the folder's weights.

    It is built without memory first, so a config that claims a huge network costs nothing.
    """
    weights = load_weights(folder)
    with torch.device("meta"):
        network = build()
    check_shapes(network.state_dict(), weights, folder)
    network.load_state_dict(weights, assign=True)
    return network


def check_shapes(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], folder: Path) -> None:
    def shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
        return {name: value.shape for name, value in weights.items()}

    if shapes(wanted) != shapes(found):
        raise GuidekitError(f"{folder} is damaged: {WEIGHTS} does not fit its other files")


def digest_of(weights: nn.Module | Mapping[str, Tensor], base: str = "") -> str:
    """Tells these weights, on this base, from any others."""
    digest = hashlib.sha256(base.encode())
    for weight in (weights.state_dict() if isinstance(weights, nn.Module) else weights).values():
        digest.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
