"""Record which of torch's operations a piece of code calls."""

from contextlib import contextmanager

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# On a GPU, these wait for it.
WAITING = {"_local_scalar_dense", "nonzero", "item", "equal", "tolist", "numpy", "cpu"}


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
            return function(*args, **kwargs or {})

    with Dispatched(), Methods():
        yield
