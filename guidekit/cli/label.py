from typing import Any

import click

import guidekit
from guidekit.cli import flags
from guidekit.support.distributed import is_main, sharing
from guidekit.support.terminal import printable


@click.command("label")
@click.argument("inputs", nargs=-1, required=True)
@click.option("-o", "--output", metavar="FILE", required=True, help="The JSON Lines file to write.")
@flags.judge
@flags.labels
@click.option("--split-sentences", is_flag=True, help="Follow each story with its sentences.")
@flags.reader
@flags.device
@flags.precision
def command(**options: Any) -> None:
    """Score texts with a judge, to train on them."""
    with sharing(options["device"] or "auto"):
        rows = guidekit.label(**flags.given(options))
    if is_main():
        click.echo(printable(f"{options['output']}: {rows:,} rows"))
