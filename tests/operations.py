"""Record which of torch's operations a piece of code calls."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# On a GPU, these wait for it.
WAITING = {"_local_scalar_dense", "nonzero", "item", "equal", "tolist", "numpy", "cpu"}
# So do these, which `recording` names: a copy from the host, and an index that must be counted.
HIDDEN_WAITING = {"blocking copy", "boolean index"}


@contextmanager
def recording(called):
    """List each operation's name. `tolist` and its like never reach the dispatcher."""

    class Dispatched(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__.split(".")[0])
            return function(*args, **kwargs or {})

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            called.extend(_hidden_waits(function.__name__, args, kwargs or {}))
            return function(*args, **kwargs or {})

    with Dispatched(), Methods():
        yield


def _hidden_waits(name, args, kwargs):
    if name == "new_tensor" or (name in ("tensor", "as_tensor") and "device" in kwargs):
        yield "blocking copy"
    if name in ("__getitem__", "__setitem__"):
        for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
            if isinstance(index, list):
                yield "blocking copy"
            elif isinstance(index, torch.Tensor) and index.dtype == torch.bool:
                yield "boolean index"
