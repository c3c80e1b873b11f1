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
@click.option("--seeds", metavar="0,1,2", help="Run the same targets under each of these seeds.")
@click.option("-o", "--output", metavar="DIR", required=True, help="Written, or gone on with.")
@flags.corpus
@flags.judge
@flags.labels
@click.option("--score-judge", metavar="JUDGE", help="Scores the texts; --judge then only steers.")
@click.option("--score-labels", metavar="a,b,c", help="As --labels, for that judge.")
@click.option("--sources", metavar="FILE", help="Rewrite these texts, and sample no new ones.")
@flags.rewriting
@flags.metric
@flags.sampler
def command(**options: Any) -> None:
    """Run methods on the same targets and noise, and write a report.

    A method is a guidance method, then any flags of sample that shape its texts, as in
    "cfg --schedule stepped --steps 16". Given here, such a flag holds for every row.
    """
    from guidekit.report.tables import print_comparison

    print_comparison(guidekit.compare(**flags.given(options)))
