"""Compare the tensors that a checkpoint stores with the network that was loaded from it."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from guidekit.models.storage.repository import Repository
from guidekit.support.files import read_json

# In the order in which `transformers` looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def stored_tensors(repository: Repository, device: str = "meta") -> dict[str, Tensor]:
    """Its tensors by name. On the `meta` device they have dtypes and shapes, but no data."""
    from transformers.modeling_utils import load_state_dict

    files = list(islice(filter(repository.has, _WEIGHT_FILES), 1))
    if files and files[0].endswith(".json"):
        files = sorted(set(read_json(repository.folder / files[0])["weight_map"].values()))
    folder = repository.require(*files or _WEIGHT_FILES[:1])
    shards = [load_state_dict(str(folder / file), map_location=device) for file in files]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def quantised_weights(network: nn.Module, stored: Mapping[str, Tensor]) -> list[str]:
    """The weights that are stored as integers or 8-bit floats. Buffers may be, and are left out."""
    endings = {name.rpartition(".")[2] for name, _ in network.named_parameters()}
    return [
        name
        for name, tensor in stored.items()
        if tensor.dtype not in _PLAIN_DTYPES and name.rpartition(".")[2] in endings
    ]


def loading_report(network: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    """What `output_loading_info` gives, for a class that keeps the stored names."""
    own = network.state_dict(keep_vars=True)
    loaded = {id(tensor) for name, tensor in own.items() if name in stored}  # some are tied
    buffers = dict(network.named_buffers())
    return {
        "missing_keys": [name for name, tensor in own.items() if id(tensor) not in loaded],
        "unexpected_keys": stored.keys() - own.keys() - buffers.keys(),
    }


def restore_buffers(network: Any) -> None:
    """Give the buffers that no checkpoint stores the values that the class's `__init__` gives.

    `transformers` 5 leaves them as uninitialised memory in a class that was written for 4.
    """
    from accelerate import init_empty_weights

    if unstored := dict(network.named_buffers()).keys() - network.state_dict().keys():
        with init_empty_weights(include_buffers=False):
            fresh = type(network)(network.config)
        for name in unstored:
            network.get_buffer(name).copy_(fresh.get_buffer(name))
