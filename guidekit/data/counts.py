"""How many rows each label has."""

from collections import Counter
from collections.abc import Iterable, Mapping

from guidekit.data.options import MOST_LABELS
from guidekit.support.errors import listing
from guidekit.support.labels import label_key


class LabelCounts:
    """A row counts for its top label, or for each of those that tie."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self._names = {label_key(name): name for name in labels}
        self._rows: Counter[str] = Counter()

    def add(self, labels: str | Mapping[str, float]) -> None:
        weights = {labels: 1.0} if isinstance(labels, str) else labels
        top = max(weights.values())
        for name, weight in weights.items():
            if weight == top > 0:
                self._count(name)

    def _count(self, name: str) -> None:
        key = label_key(name)
        if key in self._names or len(self._names) < MOST_LABELS:
            self._names.setdefault(key, name)
            self._rows[key] += 1

    def __getitem__(self, name: str) -> int:
        return self._rows[label_key(name)]

    def __str__(self) -> str:
        counts = (f"{name} {self._rows[key]:,}" for key, name in sorted(self._names.items()))
        return listing(counts, 100)
