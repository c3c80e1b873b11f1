from typing import Any

import click

import guidekit
from guidekit.cli import flags, output
from guidekit.cli.sample import steering


@click.command("rewrite")
@click.argument("text", required=False)
@click.option("--file", metavar="FILE", help="Rewrite the text of each row.")
@flags.rewriting
@steering
@flags.sampler
@output.options
def command(**options: Any) -> None:
    """Change a text toward another emotion or target."""
    output.deliver(guidekit.rewrite, [options["file"]], **options)
