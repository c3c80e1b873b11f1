"""The base classes of plugins. A plugin's typed fields are its options."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Literal

from guidekit.plugin.about import About
from guidekit.plugin.options import Options
from guidekit.plugin.values import as_typed

if TYPE_CHECKING:
    from torch import Tensor

    from guidekit.diffusion.masked.drawing import Draw
    from guidekit.evaluation.measure import Judged, Measure
    from guidekit.sampling.step import Step

HOOK_VERSION = 1


class Plugin(Options):
    """`name` is what users type, and `hook_version` the version of the hooks it was written for.

    `processes` names those that it works with; with none, it works with all. `example` holds
    options, as in `key=value`, for the conformance kit to check it with. `revision` rises when
    the same options come to give other texts, so that stored rows are not made again wrongly.
    """

    name: ClassVar[str]
    hook_version: ClassVar[int] = HOOK_VERSION
    processes: ClassVar[tuple[str, ...]] = ()
    example: ClassVar[str] = ""
    revision = 1
    abstract: ClassVar[bool]  # set in a base class, whose name its subclasses must not inherit

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "name") and "abstract" not in vars(cls):
            cls.name = cls.__name__.lower()
        if isinstance(cls.processes, str):
            cls.processes = (cls.processes,)

    def __str__(self) -> str:
        """The plugin as it is typed, with the options that differ from their defaults."""
        changed = [
            f"{key}={as_typed(getattr(self, key))}"
            for key, about in self.describe().items()
            if "default" not in about or getattr(self, key) != about["default"]
        ]
        return self.name + (":" + ",".join(changed) if changed else "")


class Guidance(Plugin):
    """A guidance method. Its methods that are named as sampling hooks are called by the loop.

    `judge_use` says whether it can steer by `run.judge`, or cannot steer without a judge.
    """

    abstract = True
    processes: ClassVar[tuple[str, ...]] = ("continuous",)
    judge_use: ClassVar[Literal["optional", "required"] | None] = None


class Schedule(Plugin):
    """Shapes the weight f, by which each method scales its strength."""

    abstract = True

    def at(self, progress: float) -> float:
        """f at a progress from 0 (noise) to 1 (text)."""
        raise NotImplementedError("a schedule defines at(progress)")

    def weight(self, step: "Step") -> float:
        return self.at(step.progress)


class Order(Plugin):
    """Chooses which masks open next. It defines `priority` or `score`; the highest open first."""

    abstract = True
    processes = ("masked",)
    eager: ClassVar[bool] = False  # it opens a mask in every step, also ahead of the schedule

    def priority(self, step: "Step") -> "Tensor":
        """(rows, length) scores that need no prediction, so that only the winners get one."""
        raise NotImplementedError("an order defines priority(step) or score(step, draw)")

    def score(self, step: "Step", draw: "Draw") -> "Tensor":
        """(rows, places) scores for the tokens that were drawn."""
        raise NotImplementedError("an order defines priority(step) or score(step, draw)")

    def count(self, scores: "Tensor", due: "Tensor") -> "Tensor":
        """How many masks each row opens after `score`. It is never fewer than are `due`."""
        return due


class Metric(Plugin):
    """Measures finished texts. `about` describes its measures for tables and figures.

    `needs` lists what it reads of `Judged` that is not always there: `sources`, or `real`.
    """

    abstract = True
    about: ClassVar[Mapping[str, About]] = {}
    needs: ClassVar[tuple[str, ...]] = ()
    beside: ClassVar[tuple[str, ...]] = ()  # metrics without which it misleads; they are added

    def load(self, device: str) -> None:
        """Fetch what `measure` needs. It is called before any sampling starts."""

    def measure(self, judged: "Judged") -> "dict[str, Measure]":
        raise NotImplementedError("a metric defines measure(judged)")
