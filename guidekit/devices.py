"""The choice of device and of arithmetic."""

from contextlib import AbstractContextManager
from typing import Literal

import torch

from guidekit.errors import GuidekitError, brief

Precision = Literal["auto", "fp32", "bf16"]


def pick_device(name: str = "auto") -> torch.device:
    """The named device. `auto` is CUDA where there is one, and the CPU elsewhere."""
    gpus = torch.cuda.device_count()
    valid = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    name = str(name).lower()
    if name not in valid:
        raise GuidekitError(f"no device {brief(name)} here; devices: {', '.join(valid)}")
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated, it is several times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


def uses_bf16(device: torch.device, precision: str, *, training: bool = False) -> bool:
    """Resolve a precision. Outside training `auto` keeps a CPU in fp32, whose results repeat."""
    if precision not in ("auto", "fp32", "bf16"):
        raise GuidekitError(f"precision must be one of auto, fp32, bf16, not {brief(precision)}")
    if precision == "auto":
        return (training or device.type == "cuda") and has_fast_bf16(device)
    return precision == "bf16"


def autocast(device: torch.device, bf16: bool) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)
