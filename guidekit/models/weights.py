"""Weights on disk: safetensors in fp16."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor, nn

from guidekit.support.errors import GuidekitError
from guidekit.support.files import replacing
from guidekit.support.formats import parsing

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
CARD = "README.md"
ASSETS = Path(__file__).parent.parent / "assets"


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


def load_into(network: nn.Module, folder: Path) -> None:
    weights = load_weights(folder)
    shapes = {name: value.shape for name, value in network.state_dict().items()}
    if shapes != {name: value.shape for name, value in weights.items()}:
        raise GuidekitError(f"{folder} is damaged: {WEIGHTS} does not fit its other files")
    network.load_state_dict(weights)


def digest_of(network: nn.Module) -> str:
    """Tells these weights from any others."""
    digest = hashlib.sha256()
    for weight in network.state_dict().values():
        digest.update(weight.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
