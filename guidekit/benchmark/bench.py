"""`bench`: choose the measurements, and gather their figures."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from guidekit.benchmark import continuous, losses, training, untrained
from guidekit.benchmark import scaling as whole_commands
from guidekit.benchmark.subject import Subject
from guidekit.benchmark.timing import Figures
from guidekit.models.continuous.denoiser import Architecture
from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.loading import load_model, speed_up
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

    growth: Callable[[], Figures]
    with tempfile.TemporaryDirectory() as scratch:
        if model is None:
            about = {"preset": preset or "small"}
            options = {"compile": compile, "cuda_graphs": cuda_graphs}
            sections = _of_a_preset(about["preset"], options, precisions, device, seconds)
            growth = partial(whole_commands.growth, device)
        else:
            about = {"model": str(model)}
            if model == _RANDOM:
                untrained.write_modernbert(Path(scratch))
            folder = scratch if model == _RANDOM else str(model)
            subject = Subject(folder, family, trust_remote_code, device, precisions)
            subject.speed_up(compile, cuda_graphs)
            sections = {"sampling": partial(subject.sampling, seconds)}
            if precisions and model != _RANDOM:
                sections["validation_loss"] = partial(subject.validation_loss, given_texts)
            if "int8" in precisions and subject.takes_an_adapter:
                sections["adapter_training"] = partial(subject.adapter_training, seconds)
            growth = subject.growth

        sections["memory"] = lambda: {"peak_megabytes": _peak_bytes(place) / 2**20}
        if scaling:
            sections["over_importing_torch"] = whole_commands.start_up
            sections["at_ten_times_the_size"] = growth
        if quality:
            sections["by_steps"] = lambda: continuous.by_steps(load_model(device=device))
        return {"run": _machine(place) | about | {"compiled": compile}} | _measured(sections)


def _other_precisions(device: torch.device, asked: str) -> list[str]:
    """Those to measure beside the device's default."""
    wanted = {devices.sampling_precision(device, asked)}
    if devices.has_fast_bf16(device):
        wanted.add("bf16")
    if devices.has_fast_int8(device):
        wanted.add("int8")
    return sorted(wanted - {devices.sampling_precision(device, "auto")})


def _of_a_preset(
    preset: str, options: dict[str, bool], precisions: list[str], device: str, seconds: float
) -> Sections:
    overrides = {"training": options}
    recipe = presets.merged("bench", Architecture, presets.preset_sections(preset), overrides)
    bundled = load_model(device=device)

    def untrained_in(precision: str) -> ContinuousModel:
        model = untrained.continuous_model(recipe, bundled)
        model.network.to(bundled.device).eval().requires_grad_(False)
        speed_up(model, int8=precision == "int8")
        if options["compile"] and not model.int8:
            model.compile()
        if options["cuda_graphs"]:
            model.use_cuda_graphs()
        return model

    def sampling() -> Figures:
        others = {name: untrained_in(name) for name in precisions}
        return continuous.measure(untrained_in("auto"), others, seconds)

    fill = preset not in presets.FIXED_BATCHES
    return {
        "training": lambda: training.measure(recipe, bundled, device, seconds, fill=fill),
        "sampling": sampling,
    }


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

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
