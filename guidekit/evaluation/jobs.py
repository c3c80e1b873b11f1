"""The sampling runs of a comparison, all checked before any text is made."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from guidekit.evaluation import cells
from guidekit.evaluation.drift import Drift
from guidekit.evaluation.inputs import comparison_contexts, comparison_targets
from guidekit.evaluation.spec import Method, Spec
from guidekit.models.loading import load_model
from guidekit.models.model import Model
from guidekit.plugin.base import Guidance
from guidekit.plugin.registry import Registry
from guidekit.sampling.sample import Samples, sample
from guidekit.support import files
from guidekit.support.errors import GuidekitError

_BASELINES = [
    Method(cells.UNCONDITIONAL, {"guidance": ["none"]}),
    Method(cells.PLAIN, {"guidance": ["cfg"], "scale": 1}),
]
# A method that gives one of a pair replaces both of the comparison's.
_ALTERNATIVES = [{"context", "contexts"}, {"prompt", "template"}, {"model", "family"}]


@dataclass(frozen=True)
class Job:
    """A method at a scale and a seed. `key` changes with all that its texts depend on."""

    method: Method
    scale: float | None
    key: str
    samples: Samples
    drift: Drift | None
    arguments: dict[str, Any]


class Jobs:
    """`all` holds the jobs of the first seed.

    `targets` is None if the model has no labels, and `contexts` if no file gives any.
    """

    def __init__(self, wanted: Spec, registry: Registry) -> None:
        shared = self._shared = wanted.shared
        self._registry = registry
        self._model_named = cache(self._load)
        self._input_files: dict[str, str] = {}
        for method in wanted.methods:  # a mistyped name is found before a model is downloaded
            for spec in method.arguments.get("guidance", ()):
                registry.find_spec(spec, Guidance)

        self.contexts = comparison_contexts(shared, wanted.reading)
        model = self._model(shared.sample_arguments())
        count = len(self.contexts) if self.contexts else shared.n
        self.targets = comparison_targets(shared, model, count, wanted.reading)
        self._count = len(self.targets) if self.targets else count or shared.DEFAULT_TEXTS

        self.all = [job for method in [*_BASELINES, *wanted.methods] for job in self._jobs(method)]
        seen = set()
        for job in self.all:
            if (job.method.name, job.scale) in seen:
                raise GuidekitError(f"the method {job.method.name} is given twice")
            seen.add((job.method.name, job.scale))

    def store_inputs(self, folder: Path) -> None:
        """Write the targets and contexts, and let each row name that file for its texts' sake."""
        for field, values in (("target", self.targets), ("context", self.contexts)):
            if values is None:
                continue
            path = folder / cells.INPUTS / f"{field}s-{cells.identity(values)}.jsonl"
            files.write_lines(path, (files.json_line({field: value}) for value in values))
            self._input_files[f"{field}s"] = str(path)
        for job in self.all:
            self._name_inputs(job)

    def with_seed(self, job: Job, seed: int) -> Job:
        """Made only when its turn comes, since a job holds the networks that its plugins load."""
        if seed == self._shared.seed:
            return job
        again = self._job(job.method, job.arguments | {"seed": seed})
        self._name_inputs(again)
        return again

    def _name_inputs(self, job: Job) -> None:
        recorded = job.samples.settings["arguments"]
        for name, path in self._input_files.items():
            if isinstance(recorded.get(name), dict):  # too long to be recorded
                recorded[name] = path

    def _jobs(self, method: Method) -> list[Job]:
        arguments = {"guidance": ["cfg"], **self._shared.sample_arguments()}
        arguments |= {"n": self._count, "targets": self.targets, "contexts": self.contexts}
        for pair in _ALTERNATIVES:
            if pair & method.arguments.keys():
                arguments = {k: v for k, v in arguments.items() if k not in pair - {"model"}}
        arguments |= method.arguments
        arguments["model"] = self._model(arguments)

        scalable = (
            "scale" in self._registry.find_spec(arguments["guidance"][0], Guidance).describe()
        )
        scales = method.scales if scalable and method.scales else [arguments.get("scale")]
        return [self._job(method, arguments | {"scale": scale}) for scale in scales]

    def _job(self, method: Method, arguments: dict[str, Any]) -> Job:
        drift = Drift() if arguments["model"].process.name in Drift.processes else None
        samples = sample(**arguments, plugins=self._registry, observers=filter(None, [drift]))
        run = samples.run
        scale = None if method in _BASELINES else getattr(run.plugins[0], "scale", None)
        key = cells.identity(samples.settings, self.targets, self.contexts, plugins=run.all_plugins)
        return Job(method, scale, key, samples, drift, arguments)

    def _model(self, arguments: dict[str, Any]) -> Model:
        trusted = bool(arguments.get("trust_remote_code"))
        return self._model_named(
            arguments["model"], arguments.get("family"), arguments["precision"], trusted
        )

    def _load(self, name: str, family: str | None, precision: str, trusted: bool) -> Model:
        return load_model(
            name,
            device=self._shared.device,
            precision=precision,
            family=family,
            trust_remote_code=trusted,
            plugins=self._registry,
        )
