"""Run under torchrun: train, and write each process's weights and rows."""

import os
import sys

from safetensors.torch import save_file

from guidekit.cli import main
from guidekit.training.loop import Trainer

run = Trainer.run


def recorded(trainer, max_minutes):
    result = run(trainer, max_minutes)
    rows = trainer.batches.load(next(trainer.order))[0]
    save_file({**trainer.state.weights, "rows": rows}, f"rank{os.environ['RANK']}.safetensors")
    return result


Trainer.run = recorded
main(sys.argv[1:])
