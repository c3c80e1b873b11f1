"""Record which of torch's operations a piece of code calls."""

from torch.utils._python_dispatch import TorchDispatchMode

WAITING = {"_local_scalar_dense", "nonzero", "item", "equal"}  # on a GPU, these wait for it


class Operations(TorchDispatchMode):
    def __init__(self, called):
        super().__init__()
        self.called = called

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.called.add(function.__name__.split(".")[0])
        return function(*args, **kwargs or {})
