"""The choice of device and of arithmetic."""

from contextlib import AbstractContextManager
from typing import Literal

import torch

from guidekit.support.errors import GuidekitError, brief

Precision = Literal["auto", "fp32", "bf16"]


def pick_device(name: str = "auto") -> torch.device:
    """The named device. `auto` is CUDA where there is one, and the CPU elsewhere."""
    gpus = torch.cuda.device_count()
    valid = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    name = str(name).lower()
    if name not in valid:
        raise GuidekitError(f"no device {brief(name)} here; devices: {', '.join(valid)}")
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        # cuDNN's attention builds a plan for each new shape, and batches of texts have many.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 faster than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # On Intel's cores AVX-512's bf16 products run at about half the rate of fp32; AMX is faster.
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]))


def has_fast_int8(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def uses_bf16(device: torch.device, precision: str, *, training: bool = False) -> bool:
    """Resolve a precision. Outside training `auto` keeps a CPU in fp32, whose results repeat."""
    if precision not in ("auto", "fp32", "bf16"):
        raise GuidekitError(f"precision must be one of auto, fp32, bf16, not {brief(precision)}")
    if precision == "auto":
        return (training or device.type == "cuda") and has_fast_bf16(device)
    return precision == "bf16"


def should_compile(device: torch.device, asked: bool | None) -> bool:
    """Unless asked, a GPU compiles if it can. To ask for what cannot be done is an error."""
    wanted = device.type == "cuda" if asked is None else asked
    missing = _missing_compiler(device) if wanted else None
    if asked and missing:
        raise GuidekitError(f"compiling needs {missing}, and none is installed; turn compile off")
    return wanted and not missing


def _missing_compiler(device: torch.device) -> str | None:
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton"
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return "a C++ compiler"
    return None


def autocast(device: torch.device, bf16: bool) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)
