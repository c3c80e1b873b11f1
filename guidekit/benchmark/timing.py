"""Time work fairly on a machine whose speed wanders."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

Figures = dict[str, Any]
Work = Callable[[], float]  # does a piece of work, and returns its size
_TURN = 0.05  # least seconds of a turn, so that a GPU has work queued


def sized(size: float, function: Callable[..., object], *inputs: Any, **options: Any) -> Work:
    def work() -> float:
        function(*inputs, **options)
        return size

    return work


def rates(
    works: Mapping[str, Work],
    seconds: float,
    device: torch.device,
    warm_ups: Iterable[Work] | None = None,
) -> dict[str, float]:
    """Each work's size per second. They take short turns, so a slow spell meets them all.

    Each runs once before the clock starts, unless `warm_ups` are given to run in their place.
    """
    spent, done = dict.fromkeys(works, 0.0), dict.fromkeys(works, 0.0)
    for work in warm_ups or works.values():
        work()
    while spent[name := min(spent, key=spent.__getitem__)] <= seconds:
        size, started = 0.0, _now(device)
        while not size or time.perf_counter() - started < min(_TURN, seconds):
            size += works[name]()
        spent[name] += _now(device) - started
        done[name] += size
    return {name: done[name] / spent[name] for name in works}


def ceiling(device: torch.device, precision: str, seconds: float) -> Work:
    """The fastest of several large matrix products. Its size is its operations."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    works: dict[str, Work] = {}
    for size in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
        works[f"{size}"] = sized(2 * size**3, torch.mm, a, b, out=out)
        works[f"{size}, transposed"] = sized(2 * size**3, torch.mm, a, b.T, out=out)
    speed = rates(works, seconds / len(works) / 2, device)
    return works[max(speed, key=speed.__getitem__)]


def against_the_ceiling(speed: Mapping[str, float], flops_per_token: float) -> Figures:
    return {
        "ceiling_gflops": speed["ceiling"] / 1e9,
        "mflop_per_token": flops_per_token / 1e6,
        "share_of_ceiling": speed["ours"] * flops_per_token / speed["ceiling"],
    }


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
