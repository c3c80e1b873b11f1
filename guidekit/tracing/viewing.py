"""What `watch` and `trace` ask of a function that makes texts."""

import sys
from collections.abc import Generator, Iterator

from guidekit.hooks.sample import Sample
from guidekit.support.distributed import writes
from guidekit.support.files import PathLike
from guidekit.tracing.page import check_path
from guidekit.tracing.trace import Trace
from guidekit.tracing.watch import Watch


class Viewing:
    """Add `observers` to the run, after its methods, and pass its samples through `follow`."""

    def __init__(self, watch: bool = False, trace: PathLike | None = None) -> None:
        self._path = None if trace is None else check_path(trace)
        self._trace = Trace() if self._path and writes() else None
        self._watch = Watch() if watch and writes() and sys.stderr.isatty() else None
        self.observers = [observer for observer in (self._trace, self._watch) if observer]

    def follow(self, samples: Iterator[Sample], total: int) -> Generator[Sample, None, None]:
        """The same samples. The page is written when they end, fail, or are closed."""
        if self._watch:
            samples = _watched(samples, total, self._watch)
        try:
            for sample in samples:
                if self._trace:
                    self._trace.note(sample)
                yield sample
        finally:
            if self._path and self._trace and self._trace.texts:
                self._trace.save(self._path)


def _watched(samples: Iterator[Sample], total: int, watch: Watch) -> Iterator[Sample]:
    """The view is erased before each sample is handed over, so the caller may print or stop."""
    watch.total = total
    try:
        for sample in samples:
            watch.clear()
            watch.done += 1
            yield sample
    finally:
        watch.clear()
