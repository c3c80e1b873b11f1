from typing import Any

import click

import guidekit
from guidekit.cli import flags
from guidekit.support.terminal import printable


@click.command("prepare")
@click.argument("inputs", nargs=-1, required=True)
@flags.folder
@click.option("--model", metavar="builtin|DIR|HUB_ID", help="Use this model's tokenizer.")
@click.option("--vocabulary", type=int, metavar="N", help="Most tokens in a new tokenizer.")
@click.option("--max-length", type=int, metavar="TOKENS", help="Longer texts are dropped.")
@click.option("--validation", type=float, metavar="SHARE", help="Share of the stories held out.")
@click.option(
    "--context", type=float, metavar="SHARE", help="Share of sentences also shown after another."
)
@flags.reader
def command(**options: Any) -> None:
    """Tokenise labelled files, ready to train anywhere."""
    click.echo(printable(str(guidekit.prepare(**flags.given(options)))))
