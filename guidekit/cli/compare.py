from typing import Any

import click

import guidekit
from guidekit.cli import flags


@click.command("compare")
@click.argument("spec", metavar="[SPEC.toml]", required=False)
@click.option(
    "--method", "methods", metavar="METHOD", multiple=True, help='As in "cfg --schedule stepped".'
)
@click.option("--scales", metavar="1,2,3", help="Each method's own scale unless given.")
@click.option("-n", type=int, metavar="N", help="Texts for each method and scale.")
@click.option("-o", "--output", metavar="DIR", required=True, help="Written, or gone on with.")
@flags.model
@flags.targets
@click.option("--corpus", metavar="FILE", help="Real texts, to measure beside the rest.")
@flags.unit
@flags.sampler
@flags.seed
@flags.judge
@flags.metric
@flags.plugin
@flags.batch_size
@flags.device
def command(**options: Any) -> None:
    """Run methods on the same targets and noise, and write a report.

    A method is a guidance method, then any of these flags of sample: --guidance, --scale,
    --schedule, --mask-last, --prompt, --template, --steps, --eta, --temperature, --model.
    """
    from guidekit.report.tables import print_comparison

    print_comparison(guidekit.compare(**flags.given(options)))
