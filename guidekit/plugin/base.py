"""The base classes of plugins. A plugin's typed fields are its options."""

from typing import TYPE_CHECKING, ClassVar

from guidekit.plugin.options import Options, as_text

if TYPE_CHECKING:
    from guidekit.evaluation.measure import Judged, Measure
    from guidekit.sampling.step import Step

HOOK_VERSION = 1


class Plugin(Options):
    """`name` is what users type, and `hook_version` the version of the hooks it was written for.

    `example` holds options, as in `key=value`, for the conformance kit to check it with.
    """

    name: ClassVar[str]
    hook_version: ClassVar[int] = HOOK_VERSION
    example: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "name") and cls.__module__ != __name__:
            cls.name = cls.__name__.lower()

    def __str__(self) -> str:
        """The plugin as it is typed, with the options that differ from their defaults."""
        changed = [
            f"{key}={as_text(getattr(self, key))}"
            for key, about in self.describe().items()
            if "default" not in about or getattr(self, key) != about["default"]
        ]
        return self.name + (":" + ",".join(changed) if changed else "")


class Guidance(Plugin):
    """A guidance method. Its methods that are named as sampling hooks are called by the loop."""


class Schedule(Plugin):
    """Shapes the weight f, by which each method scales its strength."""

    def at(self, progress: float) -> float:
        """f at a progress from 0 (noise) to 1 (text)."""
        raise NotImplementedError("a schedule defines at(progress)")

    def weight(self, step: "Step") -> float:
        return self.at(step.progress)


class Metric(Plugin):
    """Measures finished texts."""

    def load(self, device: str) -> None:
        """Fetch what `measure` needs. It is called before any sampling starts."""

    def measure(self, judged: "Judged") -> "dict[str, Measure]":
        raise NotImplementedError("a metric defines measure(judged)")
