"""CUDA graphs change no result on a GPU, and are refused elsewhere."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import guidekit
from toy import write_csv


def test_graphs_are_refused_where_they_cannot_serve(cli, networks):
    Path("graphs.toml").write_text("[training]\ncuda_graphs = true\n")
    data = write_csv(Path("texts.csv"), 40)
    command = ("train", data, "-o", "m", "--config", "graphs.toml", "--device", "cpu")
    cli.refuses("need a CUDA device", *command, "--preset", "tiny")
    cli.refuses("guidekit's own denoisers", *command, "--init", networks.bert)
    assert not Path("m").exists()
    cli.refuses("need a CUDA device", "sample", "--cuda-graphs", "--device", "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("masked", [False, True])
def test_on_a_gpu_graphs_write_the_plain_texts(modernbert, masked):
    options = {"n": 2, "steps": 4, "length": 6, "device": "cuda", "precision": "fp32"}
    options |= {"model": modernbert, "context": "The moon."} if masked else {}
    plain, replayed = (guidekit.sample(cuda_graphs=on, **options) for on in (False, True))
    assert [made.text for made in replayed] == [made.text for made in plain]


@pytest.mark.cuda
@pytest.mark.parametrize("process", ["continuous", "masked"])
def test_on_a_gpu_graphs_train_to_the_plain_loss(process):
    data, losses = write_csv(Path("texts.csv")), []
    for graphs in ("false", "true"):
        options = f"cuda_graphs = {graphs}\naccumulate = 2"
        Path("run.toml").write_text(f"[training]\nsave_every = 20\n{options}\n")
        command = ["train", data, "-o", graphs, "--preset", "tiny", "--process", process]
        command += ["--config", "run.toml", "--steps", "60"]
        subprocess.run([sys.executable, "-m", "guidekit", *command], check=True)
        lines = Path(graphs, "metrics.jsonl").read_text().splitlines()
        losses.append([row["loss"] for row in map(json.loads, lines) if "loss" in row])
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
