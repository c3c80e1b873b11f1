"""Print or write the samples of a command that makes texts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from guidekit.cli import flags
from guidekit.support import files
from guidekit.support.distributed import is_main, sharing
from guidekit.support.terminal import printable, progress

if TYPE_CHECKING:
    from guidekit.sampling.sample import Samples
    from guidekit.sampling.stream import Sample

options = flags.together(
    flags.as_json,
    click.option("-o", "--output", metavar="FILE", help="Write JSON Lines here."),
)


def deliver(
    generate: Callable[..., "Samples"],
    inputs: Iterable[str | None] = (),
    /,
    *,
    as_json: bool,
    output: str | None,
    **arguments: Any,
) -> None:
    """Call `generate` with a command's other flags, and put its samples where `options` say.

    `inputs` are the files that the command reads, besides those of `flags.sampler`.
    """
    named = [*inputs, *arguments["plugins"], arguments["targets"], arguments["contexts"]]
    read = [name for name in named if name]
    path = None if output is None else files.check_output_file(output, read, "settings")

    with sharing(arguments["device"] or "auto"):
        samples = generate(**flags.given(arguments))
        if not is_main():
            deque(samples, maxlen=0)
        elif path:
            files.write_lines(path, _json_lines(samples, samples.total, show_progress=True))
        elif as_json:
            for sample in samples:
                click.echo(files.json_line(sample.record()), nl=False)
        else:
            for sample in samples:
                line = _labelled(sample) if arguments["target"] is None else sample.text
                click.echo(printable(line))


def _json_lines(samples: Iterable["Sample"], total: int, show_progress: bool) -> Iterator[str]:
    with progress("Sampling", total, show=show_progress) as advance:
        for sample in samples:
            advance()
            yield files.json_line(sample.record())


def _labelled(sample: "Sample") -> str:
    if sample.target is None:
        return sample.text
    top = max(sample.target, key=sample.target.__getitem__)
    return f"{top:<{max(map(len, sample.target))}}  {sample.text}"
