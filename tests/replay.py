"""A stand-in for CUDA's graphs on a CPU.

As in a real graph, a replay runs no Python of the work's: it repeats the recorded operations, on
the same memory and with the same scalars. A recording leaves no effect, and may read nothing back.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from operations import WAITING, recording


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        names = [argument.name for argument in function._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in function._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten.append((given[argument.name].data, given[argument.name].clone()))
        result = function(*args, **kwargs)
        if not function.is_view:
            operands = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs, result))
            self.operations.append((function, *operands))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def play(self):
        for function, args, kwargs, result in self.operations:
            again = function(*args, **kwargs)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def stand_in(monkeypatch):
    """Replace the calls to CUDA. Gives a list of what they were asked to do."""
    events = []

    class Recorder:
        def __init__(self, device, generators):
            self.generators = [torch.default_generator, *generators]

        def warm_up(self, work):
            events.append("warm up")
            return work()

        def record(self, work):
            events.append("record")
            states = [generator.get_state() for generator in self.generators]
            with Tape() as tape, recording(called := []):
                outputs = work()
            assert not WAITING.union({"lift_fresh"}).intersection(called)
            tape.undo()
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)

            def replay():
                events.append("replay")
                tape.play()
                return outputs

            return replay

    monkeypatch.setattr("guidekit.support.graphs.Recorder", Recorder)
    return events
