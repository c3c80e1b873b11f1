import sys
from importlib.util import find_spec
from unittest import mock

import click

from guidekit.support.errors import GuidekitError


@click.command(
    "lm-eval", context_settings={"ignore_unknown_options": True, "help_option_names": []}
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness, with the model guidekit registered."""
    if not find_spec("lm_eval"):
        raise GuidekitError("lm-eval needs its extra; in a checkout, run pip install '.[lm-eval]'")
    from lm_eval.__main__ import cli_evaluate

    import guidekit.harness  # noqa: F401

    with mock.patch.object(sys, "argv", ["guidekit lm-eval", *arguments]):
        cli_evaluate()
