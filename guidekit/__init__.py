"""Steer diffusion language models, with every guidance method a plugin.

The names below are the public API. They load on first use, so that `--help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from guidekit.benchmark.bench import bench
    from guidekit.data.labelling import label
    from guidekit.data.preparing import prepare
    from guidekit.diffusion.prediction import Prediction
    from guidekit.diffusion.update import Level, Move
    from guidekit.errors import GuidekitError
    from guidekit.evaluation.comparison import compare
    from guidekit.evaluation.evaluate import evaluate
    from guidekit.evaluation.measure import Judged, Measure
    from guidekit.models.classifier import load_classifier
    from guidekit.models.folder import load_model
    from guidekit.models.judge import load_judge
    from guidekit.models.language import load_language_model
    from guidekit.models.model import Model
    from guidekit.options import option
    from guidekit.plugin import Guidance, Metric, Schedule
    from guidekit.registry import list_plugins
    from guidekit.sampling.run import Run
    from guidekit.sampling.sample import sample
    from guidekit.sampling.step import Branch, Step
    from guidekit.sampling.stream import Sample
    from guidekit.scaffold import new_plugin
    from guidekit.training.classifier import train_classifier
    from guidekit.training.judge import train_judge
    from guidekit.training.train import train

_HOMES = {
    "Branch": "sampling.step",
    "Guidance": "plugin",
    "GuidekitError": "errors",
    "Judged": "evaluation.measure",
    "Level": "diffusion.update",
    "Measure": "evaluation.measure",
    "Metric": "plugin",
    "Model": "models.model",
    "Move": "diffusion.update",
    "Prediction": "diffusion.prediction",
    "Run": "sampling.run",
    "Sample": "sampling.stream",
    "Schedule": "plugin",
    "Step": "sampling.step",
    "bench": "benchmark.bench",
    "compare": "evaluation.comparison",
    "evaluate": "evaluation.evaluate",
    "label": "data.labelling",
    "list_plugins": "registry",
    "load_classifier": "models.classifier",
    "load_judge": "models.judge",
    "load_language_model": "models.language",
    "load_model": "models.folder",
    "new_plugin": "scaffold",
    "option": "options",
    "prepare": "data.preparing",
    "sample": "sampling.sample",
    "train": "training.train",
    "train_classifier": "training.classifier",
    "train_judge": "training.judge",
}
__all__ = [
    "Branch",
    "Guidance",
    "GuidekitError",
    "Judged",
    "Level",
    "Measure",
    "Metric",
    "Model",
    "Move",
    "Prediction",
    "Run",
    "Sample",
    "Schedule",
    "Step",
    "bench",
    "compare",
    "evaluate",
    "label",
    "list_plugins",
    "load_classifier",
    "load_judge",
    "load_language_model",
    "load_model",
    "new_plugin",
    "option",
    "prepare",
    "sample",
    "train",
    "train_classifier",
    "train_judge",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'guidekit' has no attribute {name!r}")
    return getattr(import_module(f"guidekit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
