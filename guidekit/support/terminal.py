"""Progress on standard error, and text made safe for a terminal."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """The text on one line, with control characters spelt out so that none acts."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def progress(
    title: str, total: int | None, *, done: int = 0, show: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, note)`. A terminal gets a bar, and a log gets a line now and then."""
    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        disable=not show,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    printed = time.monotonic()

    def advance(amount: int = 1, note: str | None = None) -> None:
        nonlocal printed
        bar.advance(task, amount)
        if note is not None:
            bar.update(task, note=note)
        due = time.monotonic() - printed > _SECONDS_BETWEEN_LINES
        if show and due and not bar.console.is_terminal:
            printed, state = time.monotonic(), bar.tasks[0]
            line = f"{title} {state.completed:.0f}/{total or '?'} {state.fields['note']}"
            print(line, file=sys.stderr, flush=True)

    with bar:
        yield advance
