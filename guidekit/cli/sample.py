from collections import deque
from collections.abc import Iterator
from typing import Any

import click

import guidekit
from guidekit.cli import flags
from guidekit.support import files
from guidekit.support.distributed import is_main, sharing
from guidekit.support.terminal import printable, progress


@click.command("sample")
@click.option(
    "--emotion", "--target", "target", metavar="TARGET", help="joy, or joy=0.7,sadness=0.3."
)
@click.option(
    "--guidance", metavar="SPEC", multiple=True, help="NAME[:key=value,...]; cfg unless given."
)
@click.option("--scale", type=float, metavar="S", help="The first method's scale.")
@click.option("--schedule", metavar="SPEC", help="Shapes the guidance over the steps.")
@click.option("--mask-last", metavar="20|10%", help="No guidance in the last steps.")
@flags.sampler
@flags.as_json
@click.option("-o", "--output", metavar="FILE", help="Write JSON Lines here.")
def command(as_json: bool, output: str | None, **options: Any) -> None:
    """Generate texts. With no target, a few for each label."""
    inputs = [*options["plugins"], *filter(None, [options["targets"], options["contexts"]])]
    path = None if output is None else files.check_output_file(output, inputs, "settings")
    with sharing(options["device"] or "auto"):
        samples = guidekit.sample(**flags.given(options))

        def lines() -> Iterator[str]:
            with progress("Sampling", samples.total, show=path is not None) as advance:
                for sample in samples:
                    advance()
                    yield files.json_line(sample.record())

        if not is_main():
            deque(samples, maxlen=0)
        elif path:
            files.write_lines(path, lines())
        elif as_json:
            for line in lines():
                click.echo(line, nl=False)
        else:
            for sample in samples:
                click.echo(
                    printable(_labelled(sample) if options["target"] is None else sample.text)
                )


def _labelled(sample: "guidekit.Sample") -> str:
    if sample.target is None:
        return sample.text
    top = max(sample.target, key=sample.target.__getitem__)
    return f"{top:<{max(map(len, sample.target))}}  {sample.text}"
