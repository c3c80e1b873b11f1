"""The sampling runs of a comparison, all checked before any text is made."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from guidekit.evaluation import cells
from guidekit.evaluation.drift import Drift
from guidekit.evaluation.inputs import (
    comparison_contexts,
    comparison_sources,
    drawn_targets,
    targets_from_file,
)
from guidekit.evaluation.keys import identity
from guidekit.evaluation.repeat import SPEC_FILE
from guidekit.evaluation.spec import Method, Spec
from guidekit.hooks.guidance import Guidance
from guidekit.models.judges.base import Judge
from guidekit.models.loading import load_model
from guidekit.models.model import Model
from guidekit.plugin.registry import Registry
from guidekit.rewriting.rewrite import rewrite
from guidekit.rewriting.rewriter import RewriteOptions
from guidekit.sampling.requests import Target
from guidekit.sampling.sample import Samples, sample
from guidekit.sampling.targets import TargetLabels
from guidekit.support import files
from guidekit.support.errors import GuidekitError, listing

_BASELINES = [
    Method(cells.UNCONDITIONAL, {"guidance": ["none"]}),
    Method(cells.PLAIN, {"guidance": ["cfg"], "scale": 1}),
]
# A method that gives one of a pair replaces both of the comparison's.
_ALTERNATIVES = [
    {"context", "contexts"},
    {"prompt", "template"},
    {"regex", "json_schema"},
    {"model", "family"},
]
_log = logging.getLogger(__name__)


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

    `targets` is None if there are no labels to steer toward, and `contexts` and `sources` if no
    file gives any. `judge` is the one that methods steer by. `methods` are those that are
    wanted, with the `earlier` ones of the folder.
    """

    def __init__(self, wanted: Spec, registry: Registry, earlier: list[Method]) -> None:
        shared = self._shared = wanted.shared
        self._registry, self._reading = registry, wanted.reading
        self._model_named = cache(self._load)
        self._input_files: dict[str, str] = {}
        for method in wanted.methods:  # a mistyped name is found before a model is downloaded
            for spec in method.arguments.get("guidance", ()):
                registry.find_spec(spec, Guidance)
        kept = [old for old in earlier if not any(_replaces(new, old) for new in wanted.methods)]
        with _about_earlier_methods():
            kept_read_judge = any(self._judge_uses(method) for method in kept)
        reads_judge = kept_read_judge or any(self._judge_uses(method) for method in wanted.methods)

        self.contexts = comparison_contexts(shared, wanted.reading)
        self.sources = comparison_sources(shared, wanted.reading)
        model = self._model(shared.sample_arguments())
        self.judge = wanted.load_judge("judge")
        count = len(self.sources or self.contexts or ()) or shared.n
        self._labels, self.targets = self._targets(model, count, reads_judge)
        self._count = len(self.targets) if self.targets else count or shared.DEFAULT_TEXTS

        # With a judge's labels and no context, plain conditioning would be the unconditional row.
        has_condition = not self._labels.judge or self._has_context
        baselines = _BASELINES if has_condition else _BASELINES[:1]
        self.all = [job for method in [*baselines, *wanted.methods] for job in self._jobs(method)]
        seen = set()
        for job in self.all:
            if (job.method.name, job.scale) in seen:
                raise GuidekitError(f"the method {job.method.name} is given twice")
            seen.add((job.method.name, job.scale))
        self.methods = wanted.methods
        self._keep(kept, earlier)

    def _keep(self, kept: list[Method], earlier: list[Method]) -> None:
        """Add the rows of earlier methods that were not asked for again, in their old order."""
        asked = {(job.method.name, job.scale) for job in self.all}
        with _about_earlier_methods():
            jobs = [job for method in kept for job in self._jobs(method)]
        added = [job for job in jobs if (job.method.name, job.scale) not in asked]
        if not added:
            return
        names = dict.fromkeys(job.method.name for job in added)
        _log.info("earlier methods stay in the comparison: %s", listing(names))

        order = [method.name for method in [*_BASELINES, *earlier, *self.methods]]
        self.all = sorted([*added, *self.all], key=lambda job: order.index(job.method.name))
        self.methods = []
        for _, group in groupby(self.all, key=lambda job: job.method.name):
            first, *others = group
            if others:
                scales = tuple(job.scale or 0 for job in [first, *others])
                self.methods.append(replace(first.method, scales=scales))
            elif first.method not in _BASELINES:
                self.methods.append(first.method)

    @property
    def _has_context(self) -> bool:
        return bool(self.contexts or self._shared.context)

    def _targets(
        self, model: Model, count: int | None, reads_judge: bool
    ) -> tuple[TargetLabels, list[Target] | None]:
        shared = self._shared
        if shared.targets is not None:
            return targets_from_file(shared, model, self.judge, count, self._reading)
        needs_labels = model.labels and not self._has_context
        labels = TargetLabels.for_no_target(
            model, self.judge if reads_judge or needs_labels else None
        )
        return labels, drawn_targets(shared, labels, count or shared.DEFAULT_TEXTS)

    def _judge_uses(self, method: Method) -> set[str]:
        specs = method.arguments.get("guidance", ())
        uses = {self._registry.find_spec(spec, Guidance).judge_use for spec in specs}
        return {use for use in uses if use}

    def store_inputs(self, folder: Path) -> None:
        """Write the targets and contexts, and let each row name that file for its texts' sake."""
        for field, values in (("target", self.targets), ("context", self.contexts)):
            if values is None:
                continue
            path = folder / cells.INPUTS / f"{field}s-{identity(values)}.jsonl"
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
        arguments |= self._steering_judge(method) | method.arguments
        arguments["model"] = self._model(arguments)

        if self.sources is None and arguments.keys() & RewriteOptions.describe().keys():
            raise GuidekitError("--strength and --candidates are for rewriting; give --sources")

        scalable = (
            "scale" in self._registry.find_spec(arguments["guidance"][0], Guidance).describe()
        )
        scales = method.scales if scalable and method.scales else [arguments.get("scale")]
        return [self._job(method, arguments | {"scale": scale}) for scale in scales]

    def _steering_judge(self, method: Method) -> dict[str, Judge]:
        """A method that can do without the judge gets it only for targets in the judge's labels."""
        has_its_own = method.arguments.keys() & {"judge", "labels"}
        needs_one = self._labels.judge or "required" in self._judge_uses(method)
        return {"judge": self.judge} if needs_one and not has_its_own else {}

    def _job(self, method: Method, arguments: dict[str, Any]) -> Job:
        drift = None
        if self.sources is not None:
            file, reading = self._shared.sources, self._reading.given()
            samples = rewrite(file=file, **arguments, **reading, plugins=self._registry)
        else:
            drift = Drift() if arguments["model"].process in Drift.processes else None
            samples = sample(**arguments, plugins=self._registry, observers=filter(None, [drift]))
        run = samples.run
        scale = None if method in _BASELINES else getattr(run.plugins[0], "scale", None)
        judge = [run.judge.digest, run.judge.files_digest] if run.judge else []
        key = identity(
            samples.settings, self.targets, self.contexts, *judge, plugins=run.all_plugins
        )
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


def _replaces(new: Method, old: Method) -> bool:
    """A method takes the place of one of its name, unless it only brings other scales."""
    return new.name == old.name and (new.typed != old.typed or new.scales == old.scales)


@contextmanager
def _about_earlier_methods() -> Iterator[None]:
    try:
        yield
    except GuidekitError as error:
        raise GuidekitError(
            f"an earlier method of this folder cannot run with these options, so give what it "
            f"needs, or take it out of the folder's {SPEC_FILE}: {error}"
        ) from None
