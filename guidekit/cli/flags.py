"""Flags that several commands have, and the end of a training command."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from guidekit.support.distributed import is_main
from guidekit.support.terminal import printable

if TYPE_CHECKING:
    from guidekit.training.loop import TrainResult

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were typed. The others keep the Python API's defaults."""
    return {name: value for name, value in flags.items() if value is not None and value != ()}


device = click.option("--device", metavar="D", help="auto (default), cpu, cuda or cuda:N.")
precision = click.option("--precision", metavar="P", help="auto (default), fp32 or bf16.")
compiled = click.option("--compile", is_flag=True, default=None, help="Compile the denoiser first.")
model = click.option("--model", metavar="DIR|HUB_ID", help="The bundled model unless given.")
judge = click.option("--judge", metavar="builtin|DIR|HUB_ID", help="Scores the texts' labels.")
plugin = click.option(
    "--plugin", "plugins", metavar="FILE.py", multiple=True, help="Load plugins from a file."
)
metric = click.option(
    "--metric", "metrics", metavar="SPEC", multiple=True, help="Only these metrics, not all."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
folder = click.option("-o", "--output", metavar="DIR", required=True, help="The folder to write.")
seed = click.option("--seed", type=int, metavar="N", help="0 unless given.")
targets = click.option("--targets", metavar="FILE", help="JSON Lines, with a target in each row.")
unit = click.option("--unit", metavar="sentence|story", help="Whose lengths to draw.")
batch_size = click.option("--batch-size", type=int, metavar="B", help="Most texts in a batch.")
config = click.option("--config", metavar="FILE.toml", help="Options of the model and training.")

sampler = together(
    click.option("--steps", type=int, metavar="K", help="Denoising steps."),
    click.option("--eta", type=float, metavar="E", help="Fresh noise in a step, from 0 to 1."),
    click.option("--temperature", type=float, metavar="T", help="Lower is safer and duller."),
)
training = together(
    click.argument("data", nargs=-1, required=True),
    folder,
    click.option("--resume", is_flag=True, help="Go on from the folder's checkpoint."),
    click.option("--steps", type=int, metavar="N", help="Optimiser steps in all."),
    click.option("--max-minutes", type=float, metavar="M", help="Save and stop after this long."),
    seed,
    device,
)


def report_training(result: "TrainResult") -> None:
    if is_main():
        loss = result.validation_loss
        line = f"{result.folder}: step {result.step:,}"
        line += "" if loss is None else f", validation loss {loss:.4f}"
        click.echo(printable(line + ("" if result.finished else "; add --resume to go on")))
        for name, value in result.report.items():
            click.echo(f"{name}: {value:.3f}")
    if result.stopped_by:
        sys.exit(128 + result.stopped_by)
