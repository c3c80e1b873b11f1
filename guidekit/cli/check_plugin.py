import sys
from typing import Any

import click

from guidekit.cli import flags
from guidekit.support.terminal import printable


@click.command("check-plugin")
@click.argument("name")
@flags.plugin
@flags.model
@flags.network
@flags.order
@flags.device
def command(name: str, **options: Any) -> None:
    """Run the conformance kit on a plugin, given as NAME[:key=value,...]."""
    from guidekit.testing import check_plugin

    faults = check_plugin(name, **flags.given(options))
    if faults.processes:
        click.echo(f"processes: {', '.join(faults.processes)}")
    for check, fault in faults.items():
        click.echo(printable(f"FAIL  {check}: {fault}" if fault else f"ok    {check}"))
    sys.exit(int(any(faults.values())))
