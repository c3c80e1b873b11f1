import os
import signal
import subprocess
import sys
from pathlib import Path

import guidekit
from guidekit.support import files

QUICK = ("sample", "-n", 1, "--steps", 1, "-o", "out.jsonl")


def test_a_second_writer_of_one_file_is_refused(cli):
    def lines():
        cli.refuses("another run is writing out.jsonl", *QUICK)
        yield "first\n"

    files.write_lines(Path("out.jsonl"), lines())
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.jsonl": "first\n"}


def test_sigterm_leaves_the_earlier_output_and_no_scratch_file(cli, monkeypatch):
    cli(*QUICK)
    before = Path("out.jsonl").read_text()
    monkeypatch.setattr(guidekit.Sample, "record", lambda _: signal.raise_signal(signal.SIGTERM))
    assert cli.invoke(*QUICK).exit_code == 128 + signal.SIGTERM
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.jsonl": before}


def test_a_terminal_that_lacks_a_character_gets_its_escape():
    command = [sys.executable, "-m", "guidekit", "plugins", "cfg"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"(c \u2212 u)" in output
