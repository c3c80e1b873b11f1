from typing import Any

import click

import guidekit
from guidekit.cli import flags


@click.command("train-classifier")
@flags.model
@flags.network
@flags.plugin
@flags.config
@flags.training
@flags.reader
def command(**options: Any) -> None:
    """Train a classifier on a model's noised or masked texts."""
    flags.report_training(guidekit.train_classifier(**flags.given(options)))
