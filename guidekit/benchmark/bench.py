"""`bench`: choose the measurements, and gather their figures."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from guidekit.benchmark import losses, sampling, training, untrained
from guidekit.benchmark import scaling as whole_commands
from guidekit.benchmark.sampling import Others
from guidekit.benchmark.timing import Figures
from guidekit.models.continuous.denoiser import Architecture
from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.hub.model import HubModel
from guidekit.models.loading import load_model, read_model, speed_up
from guidekit.plugin.options import Options, option
from guidekit.support import devices
from guidekit.support.errors import GuidekitError
from guidekit.support.files import PathLike
from guidekit.support.terminal import progress
from guidekit.training import presets

_RANDOM = "random"  # the name of a masked network of ModernBERT-base's size, with random weights
Sections = dict[str, Callable[[], Figures]]


class _Limits(Options):
    seconds: float = option(5.0, "least time for each measurement", low=0, high=600)


def bench(
    *,
    preset: str | None = None,
    model: PathLike | None = None,
    family: str | None = None,
    trust_remote_code: bool = False,
    precision: str = "auto",
    texts: PathLike | None = None,
    seconds: float = 5.0,
    compile: bool = False,
    cuda_graphs: bool = False,
    scaling: bool = False,
    quality: bool = False,
    device: str = "auto",
) -> dict[str, Figures]:
    """Figures by section, for a model's sampling, or else for an untrained one of a preset's size.

    The precisions that the CPU is fast at are measured too, and so is `precision`.
    """
    seconds, place = _Limits(seconds=seconds).seconds, devices.pick_device(device)
    precisions = _other_precisions(place, precision)
    if model is not None and preset is not None:
        raise GuidekitError("give --preset or --model, not both")
    if model is None and (family or trust_remote_code or texts):
        raise GuidekitError("--family, --trust-remote-code and --texts need --model")
    if cuda_graphs and place.type != "cuda":
        raise GuidekitError("--cuda-graphs works only on a CUDA device")
    if texts and (not precisions or model == _RANDOM):
        raise GuidekitError("--texts is for a trained model in another --precision, such as int8")
    given_texts = losses.read_texts(texts) if texts else None
    # A GPU compiles a preset unasked, as training does, and a model only when asked.
    compile = devices.should_compile(place, compile or (None if model is None else False))
    speed_ups = {"compile": compile, "cuda_graphs": cuda_graphs}

    with tempfile.TemporaryDirectory() as scratch:
        if model is None:
            about = {"preset": preset or "small"}
            sections = _of_a_preset(about["preset"], speed_ups, precisions, device, seconds)
            commands = partial(whole_commands.whole_pipeline, device)
        else:
            about, name = {"model": str(model)}, scratch if model == _RANDOM else str(model)
            if model == _RANDOM:
                untrained.write_modernbert(Path(scratch))
            source: dict[str, Any] = {"family": family, "trust_remote_code": trust_remote_code}
            loaded = {
                each: _sped_up(
                    load_model(name, device=device, precision=each, **source), **speed_ups
                )
                for each in ("auto", *precisions)
            }
            main = loaded.pop("auto")
            if main.process == "uniform":
                raise GuidekitError(f"{name} is a uniform model, for which bench has no baseline")
            stock = partial(read_model, name, place, main.embeddings.dtype, **source)
            sections = _of_a_model(main, loaded, stock, given_texts, seconds)
            if model == _RANDOM:
                sections.pop("validation_loss", None)
            flags = ["--model", name, "--device", device, *(["--family", family] if family else [])]
            flags += ["--trust-remote-code"] if trust_remote_code else []
            commands = partial(whole_commands.sampling_alone, main, flags)

        sections["memory"] = lambda: {"peak_megabytes": _peak_bytes(place) / 2**20}
        if scaling:
            sections["over_importing_torch"] = whole_commands.start_up
            sections["at_ten_times_the_size"] = partial(whole_commands.growth, commands)
        if quality:
            sections["by_steps"] = lambda: sampling.by_steps(load_model(device=device))
        return {"run": _machine(place) | about | {"compiled": compile}} | _measured(sections)


def _other_precisions(device: torch.device, asked: str) -> list[str]:
    """Those to measure beside the device's default."""
    wanted = {devices.sampling_precision(device, asked)}
    if devices.has_fast_bf16(device):
        wanted.add("bf16")
    if devices.has_fast_int8(device):
        wanted.add("int8")
    return sorted(wanted - {devices.sampling_precision(device, "auto")})


def _sped_up(model: Any, *, compile: bool, cuda_graphs: bool) -> Any:
    if cuda_graphs:
        model.use_cuda_graphs()
    elif compile and not model.int8:
        model.compile()
    return model


def _of_a_preset(
    preset: str, speed_ups: dict[str, bool], precisions: list[str], device: str, seconds: float
) -> Sections:
    overrides = {"training": speed_ups}
    recipe = presets.merged("bench", Architecture, presets.preset_sections(preset), overrides)
    bundled, fill = load_model(device=device), preset not in presets.FIXED_BATCHES

    def untrained_in(precision: str) -> ContinuousModel:
        model = untrained.continuous_model(recipe, bundled)
        model.network.to(bundled.device).eval().requires_grad_(False)
        speed_up(model, int8=precision == "int8")
        return _sped_up(model, **speed_ups)

    return {
        "training": lambda: training.continuous(recipe, bundled, seconds, fill=fill),
        "sampling": lambda: sampling.continuous(
            untrained_in("auto"), {name: untrained_in(name) for name in precisions}, seconds
        ),
    }


def _of_a_model(
    model: Any, others: Others, stock: Callable[[], Any], texts: list[str] | None, seconds: float
) -> Sections:
    if model.left_to_right:
        if texts:
            raise GuidekitError(f"--texts is for models that see the whole text, not {model.name}")
        measure = sampling.causal if model.attention == "causal" else sampling.block_causal
        return {"sampling": partial(measure, model, others, seconds)}

    sections: Sections = {"sampling": lambda: sampling.masked(model, stock(), others, seconds)}
    if isinstance(model, ContinuousModel):
        sections["sampling"] = partial(sampling.continuous, model, others, seconds)
    if others:
        sections["validation_loss"] = partial(losses.measure, model, others, texts)
    if "int8" in others and type(model) is HubModel:  # a pretrained network as it came
        sections["adapter_training"] = partial(training.adapter, model, seconds)
    return sections


def _machine(device: torch.device) -> Figures:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _measured(sections: Sections) -> dict[str, Figures]:
    results = {}
    with progress("Measuring", len(sections)) as advance:
        for section, measure in sections.items():
            advance(0, section)
            results[section] = measure()
            advance()
    return results


def _peak_bytes(device: torch.device) -> int:
    """Of the whole benchmark, with its baseline."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # not on Windows

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
