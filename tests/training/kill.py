"""Train in a child process, kill it at random moments, and resume it until it ends.

Every other kill waits for a save to begin. Prints the number of kills.
"""

import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch._dynamo  # noqa: F401  (imported once here, and not in each child)

import guidekit


def saving(since):
    with suppress(FileNotFoundError):
        return any(path.stat().st_mtime > since for path in folder.glob(".*.tmp"))


corpus, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
config = {"training": {"save_every": 2, "batch_tokens": 64, "accumulate": 2, "dropout": 0.1}}
train, rng, kills = guidekit.train, random.Random(0), 0
while True:
    if not (child := os.fork()):
        train(corpus, folder, preset="tiny", config=config, steps=steps, resume=True, device="cpu")
        os._exit(0)
    if kills < int(sys.argv[4]):
        started = time.time()
        while kills % 2 and time.time() < started + 20 and not saving(started):
            pass
        time.sleep(rng.random() * (0.003 if kills % 2 else 0.25))
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != -signal.SIGKILL:
        print(kills)
        sys.exit(status)
    kills += 1
