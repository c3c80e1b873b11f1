"""The base class of metrics."""

from collections.abc import Mapping
from typing import ClassVar

from guidekit.evaluation.measure import Judged, Measure
from guidekit.plugin.about import About
from guidekit.plugin.base import Plugin


class Metric(Plugin):
    """Measures finished texts. `about` describes its measures for tables and figures.

    `needs` lists what it reads of `Judged` that is not always there: `sources`, `real`, or the name
    of a column of the inputs.
    """

    abstract = True
    _kind = "metric"
    about: ClassVar[Mapping[str, About]] = {}
    needs: ClassVar[tuple[str, ...]] = ()
    beside: ClassVar[tuple[str, ...]] = ()  # metrics without which it misleads; they are added

    def load(self, device: str) -> None:
        """Fetch what `measure` needs. It is called before any sampling starts."""

    def measure(self, judged: Judged) -> dict[str, Measure]:
        raise NotImplementedError("a metric defines measure(judged)")
