"""Share work among the processes of a `torchrun` or `accelerate launch` job."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_sharing = ContextVar("sharing", default=False)


def is_main() -> bool:
    """Whether this is the one process that writes."""
    return os.environ.get("RANK", "0") == "0" or not launched()


def writes() -> bool:
    """Whether this process writes what `shared_out` gives."""
    return is_main() or not _sharing.get()


def launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and "MASTER_ADDR" in os.environ


@contextmanager
def sharing(device: str) -> Iterator[None]:
    """Within this, the processes of a job split the rows of `sample` and `label`."""
    if not launched():
        yield
        return
    from accelerate import PartialState

    state = PartialState(cpu=device.lower() == "cpu")
    token = _sharing.set(True)
    try:
        yield
    finally:
        _sharing.reset(token)
    state.wait_for_everyone()
    state.destroy_process_group()


def shared_out(
    items: Iterator[Item], work: Callable[[Iterator[Item]], Iterator[Result]], share: int = 512
) -> Iterator[Result]:
    """`work(items)`, of which each process does every nth. All get all the results, in order."""
    if not _sharing.get():
        yield from work(items)
        return
    import torch.distributed as distributed

    rank, size = distributed.get_rank(), distributed.get_world_size()
    while window := list(islice(items, share * size)):
        parts: list[list[Result]] = [[]] * size
        distributed.all_gather_object(parts, list(work(iter(window[rank::size]))))
        yield from (parts[i % size][i // size] for i in range(len(window)))
