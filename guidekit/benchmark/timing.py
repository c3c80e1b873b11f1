"""Time work fairly on a machine whose speed wanders."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

Figures = dict[str, Any]
Work = Callable[[], float]  # does a piece of work, and returns its size
_TURN = 0.05  # least seconds of a turn, so that a GPU has work queued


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


def ceiling(device: torch.device, bf16: bool, seconds: float) -> Work:
    """The fastest of several large matrix products. Its size is its operations."""
    dtype = torch.bfloat16 if bf16 else torch.float32
    works: dict[str, Work] = {}
    for size in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
        works |= {f"{size} {n}": partial(_product, a, x, out) for n, x in enumerate((b, b.T))}
    speed = rates(works, seconds / len(works) / 2, device)
    return works[max(speed, key=speed.__getitem__)]


def against(speed: Mapping[str, float], each: float, bf16: bool) -> Figures:
    """The rate of `ours` beside those of `ceiling` and `plain`. A token takes `each` operations."""
    return {
        "precision": "bf16" if bf16 else "fp32",
        "ceiling_gflops": speed["ceiling"] / 1e9,
        "tokens_per_second": speed["ours"],
        "mflop_per_token": float(each) / 1e6,
        "share_of_ceiling": float(speed["ours"] * each / speed["ceiling"]),
        "times_the_baseline": speed["ours"] / speed["plain"],
    }


def _product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> float:
    torch.mm(a, b, out=out)
    return 2 * math.prod(a.shape) * b.shape[1]


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
