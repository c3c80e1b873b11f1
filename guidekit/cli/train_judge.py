from typing import Any

import click

import guidekit
from guidekit.cli import flags


@click.command("train-judge")
@click.option("--encoder", metavar="DIR|HUB_ID", help="all-MiniLM-L6-v2 unless given.")
@flags.training
@flags.reader
def command(**options: Any) -> None:
    """Fit a judge to labelled texts."""
    flags.report_training(guidekit.train_judge(**flags.given(options)))
