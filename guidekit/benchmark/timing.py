"""Time work fairly on a machine whose speed wanders."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

Work = Callable[[], float]  # does a piece of work, and returns its size
_ROUNDS = 5


def rates(
    works: Mapping[str, Work],
    seconds: float,
    device: torch.device,
    summary: Callable[[list[float]], float] = max,
) -> dict[str, float]:
    """Each work's size per second, by rounds. They take turns, so a slow spell meets them all."""
    found: dict[str, list[float]] = {name: [] for name in works}
    for work in works.values():
        work()
    for _ in range(_ROUNDS):
        for name, work in works.items():
            size, started = 0.0, _now(device)
            while not size or _now(device) - started < seconds / _ROUNDS:
                size += work()
            found[name].append(size / (_now(device) - started))
    return {name: summary(values) for name, values in found.items()}


def ceiling(device: torch.device, bf16: bool, seconds: float) -> float:
    """Operations a second of the fastest of several large matrix products."""
    dtype = torch.bfloat16 if bf16 else torch.float32
    works: dict[str, Work] = {}
    for size in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
        works |= {f"{size} {n}": partial(_product, a, x, out) for n, x in enumerate((b, b.T))}
    return max(rates(works, seconds / len(works), device).values())


def _product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> float:
    torch.mm(a, b, out=out)
    return 2 * math.prod(a.shape) * b.shape[1]


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
