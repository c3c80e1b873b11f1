import json
from typing import Any

import click

import guidekit
from guidekit.cli import flags


@click.command("eval")
@click.argument("samples", metavar="FILE")
@flags.judge
@flags.labels
@flags.corpus
@flags.settings("per_input")
@flags.metric
@flags.plugin
@flags.reader
@flags.device
@flags.as_json
def command(as_json: bool, **options: Any) -> None:
    """Score a file of texts and targets, from any system."""
    from guidekit.report.tables import print_evaluation

    result = guidekit.evaluate(**flags.given(options))
    if as_json:
        click.echo(json.dumps(result))
    else:
        print_evaluation(result)
