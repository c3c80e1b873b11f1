"""Noise that is a function of the seed, the text's index, the row's slot, the step and the place.

A generator with a state would tie a text's noise to its batch. These draws are hashes (SplitMix64)
of counters, made on the device for the whole batch at once.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_BITS, _DOUBLE_BITS = 23, 52


def key(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def row_keys(seed: int, indices: Sequence[int], slots: int, device: torch.device) -> Tensor:
    """(texts, slots) keys."""
    keys = [[key(seed, index, slot) for slot in range(slots)] for index in indices]
    return torch.tensor(keys, device=device)


def uniform(keys: Tensor, stream: int, shape: Sequence[int]) -> Tensor:
    """(rows, *shape) draws, strictly between 0 and 1."""
    counters = torch.arange(1, math.prod(shape) + 1, device=keys.device) * _GOLDEN
    bits = mixed(mixed(keys.reshape(-1, 1) ^ stream) + counters) & (2**_BITS - 1)
    return ((bits.float() + 0.5) / 2**_BITS).reshape(-1, *shape)


def normal(keys: Tensor, stream: int, shape: Sequence[int]) -> Tensor:
    return torch.erfinv(2 * uniform(keys, stream, shape) - 1) * math.sqrt(2)


def gumbel(keys: Tensor, stream: int, places: Tensor, shape: Sequence[int]) -> Tensor:
    """(rows, places, *shape) draws for these positions in the text.

    They are in float64, since float32 cuts off the tail and lowers the temperature (2409.02908).
    """
    size = math.prod(shape)
    counters = (places[..., None] * size + torch.arange(1, size + 1, device=keys.device)) * _GOLDEN
    bits = mixed(mixed(keys.reshape(-1, 1, 1) ^ stream) + counters) & (2**_DOUBLE_BITS - 1)
    even = (bits.double() + 0.5) / 2**_DOUBLE_BITS
    return -(-even.log()).log().unflatten(-1, tuple(shape))


def mixed(x: Tensor) -> Tensor:
    """SplitMix64's output function. The mask undoes the sign that a shift of int64 carries in."""
    for shift, factor in _ROUNDS:
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x
