"""Whole commands, each in its own process: their start-up, and their growth with the work."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from guidekit.support import files
from guidekit.support.errors import GuidekitError

_ROWS = 10_000


def start_up() -> dict[str, float]:
    """Times over that of importing torch."""

    def best(*arguments: str) -> float:
        return min(_measured(*arguments)[0] for _ in range(3))

    torch = best("-c", "import torch")
    first = best("-m", "guidekit", "sample", "--guidance", "cfg", "--schedule", "stepped")
    return {"first_sample": first / torch, "help": best("-m", "guidekit", "--help") / torch}


def growth(device: str) -> dict[str, float]:
    """Time and peak memory at ten times the size, over those at the size."""
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (_commands(Path(scratch, str(times)), times, device) for times in (1, 10))
    return {
        f"{command}_{what}": large[command][place] / small[command][place]
        for command in small
        for place, what in enumerate(("time", "memory"))
    }


def sampling_growth(texts: int, *flags: str) -> dict[str, float]:
    """The same for `sample` alone, with these flags."""
    command = ("-m", "guidekit", "sample", "--json", *flags, "-n")
    small, large = (_measured(*command, str(times * texts)) for times in (1, 10))
    return {"sample_time": large[0] / small[0], "sample_memory": large[1] / small[1]}


def _commands(folder: Path, times: int, device: str) -> dict[str, tuple[float, int]]:
    rng = np.random.default_rng(0)
    words = [f"word{number}" for number in range(50)]
    rows = (
        {"text": " ".join(rng.choice(words, 8)), "label": "ab"[i % 2]} for i in range(_ROWS * times)
    )
    files.write_lines(folder / "texts.jsonl", map(files.json_line, rows))
    texts, corpus, on = str(folder / "texts.jsonl"), str(folder / "corpus"), ("--device", device)
    commands = {
        "sample": ("-n", str(400 * times), "--steps", "8", "--json", *on),
        "label": (texts, "-o", str(folder / "labelled.jsonl"), *on),
        "prepare": (texts, "-o", corpus),
        "train": (
            corpus,
            "-o",
            str(folder / "model"),
            "--preset",
            "tiny",
            "--steps",
            str(150 * times),
            *on,
        ),
    }
    return {name: _measured("-m", "guidekit", name, *flags) for name, flags in commands.items()}


def _measured(*arguments: str) -> tuple[float, int]:
    """The seconds and the peak resident memory of one Python process."""
    # A child's peak starts from its parent's size, so a small go-between starts it.
    script = (
        "import resource, subprocess, sys;"
        "status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    command = [sys.executable, "-S", "-c", script, sys.executable, *arguments]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise GuidekitError(
            f"{' '.join(arguments[:3])} failed: {done.stderr.strip().splitlines()[-1:]}"
        )
    return time.perf_counter() - started, int(done.stdout)
