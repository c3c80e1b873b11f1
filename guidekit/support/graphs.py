"""CUDA graphs: record a function's kernels once for each shape, and then launch them in one call.

`make_graphed_callables` serves one shape and has no generators, and `torch.compile`'s own graphs
need a whole program for each shape. Texts come in many lengths, so this keeps a graph for each.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from guidekit.support.errors import GuidekitError

Outputs = tuple[Tensor, ...]
Work = Callable[[], Outputs]


class Graphed:
    """Calls `function` with tensors and hashable constants, by a graph for each set of shapes.

    The first call with a set is a plain one, which warms up. The second is recorded. Only the
    `most` sets that were last used are kept.

    Python does not run in a replay. So all that changes between calls must be an argument, a tensor
    that is changed in place, or one of the `generators`, and `function` may read nothing back.
    """

    def __init__(
        self,
        function: Callable[..., Outputs],
        device: torch.device,
        most: int,
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._function, self._most = function, most
        self._recorder = Recorder(device, generators)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def __call__(self, *arguments: Any) -> Outputs:
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in arguments)
        if key not in self._entries:
            return self._warm_up(key, arguments)

        self._entries.move_to_end(key)
        entry = self._entries[key]
        for buffer, argument in zip(entry.inputs, arguments, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(argument)
        if entry.replay is None:
            entry.replay = self._recorder.record(partial(self._function, *entry.inputs))
        # The graphs share their memory, so the next replay of any may overwrite these outputs.
        return tuple(output.clone() for output in entry.replay())

    def _warm_up(self, key: Hashable, arguments: Sequence[Any]) -> Outputs:
        if len(self._entries) == self._most:
            self._entries.popitem(last=False)
        inputs = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
        outputs = self._recorder.warm_up(partial(self._function, *inputs))
        self._entries[key] = _Entry(inputs)
        return outputs


@dataclass
class _Entry:
    inputs: list[Any]  # a graph reads its tensors at fixed addresses
    replay: Work | None = None


class Recorder:
    """The calls to CUDA. The default stream cannot be recorded, so it has one of its own."""

    def __init__(self, device: torch.device, generators: Sequence[torch.Generator]) -> None:
        if device.type != "cuda":
            raise GuidekitError("CUDA graphs need a CUDA device; turn them off")
        self._stream, self._generators = torch.cuda.Stream(device), generators
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def warm_up(self, work: Work) -> Outputs:
        """Do the work. What it compiles, tunes or allocates for good must not be recorded."""
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            outputs = work()
        main.wait_stream(self._stream)
        return outputs

    def record(self, work: Work) -> Work:
        """Record the work without doing it, and give a function that does it."""
        graph = torch.cuda.CUDAGraph()
        # A pool ends with its last graph, so it is taken from one that is alive.
        pool = next((other.pool() for other in self._graphs), None)
        with torch.cuda.device(self._stream.device):
            for generator in self._generators:
                graph.register_generator_state(generator)
            with torch.cuda.graph(graph, pool, self._stream):
                outputs = work()
        self._graphs.add(graph)

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
