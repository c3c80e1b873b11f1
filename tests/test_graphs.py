"""CUDA graphs: through a stand-in on a CPU, and as they are on a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import guidekit
from guidekit.support.graphs import Graphed
from replay import stand_in
from toy import write_csv

CPU = torch.device("cpu")
SMALL = {"width": 16, "heads": 1, "layers": 1}
GUIDANCE = [
    ["cfg:memory=own"],
    ["cfg:space=logits", "infill:template=The ___ ran."],
    ["keywords:words=dog"],
]


@pytest.fixture
def events(monkeypatch):
    return stand_in(monkeypatch)


def test_each_shape_and_constant_has_one_graph_and_outputs_outlive_the_next_replay(events):
    graphed = Graphed(lambda x, factor: (x * factor,), CPU, most=3)
    calls = [(torch.rand(n), factor) for _ in range(3) for n, factor in [(1, 2), (4, 2), (4, 3)]]
    results = [graphed(*call) for call in calls]
    assert events == ["warm up"] * 3 + ["record", "replay"] * 3 + ["replay"] * 3
    for (x, factor), (result,) in zip(calls, results, strict=True):
        assert torch.equal(result, x * factor)


def test_the_graph_that_was_used_longest_ago_is_dropped(events):
    graphed = Graphed(lambda x: (-x,), CPU, most=2)
    for size in (1, 2, 2, 1, 3):
        graphed(torch.ones(size))
    events.clear()
    for size in (1, 2):
        graphed(torch.ones(size))
    assert events == ["replay", "warm up"]


def test_the_stand_in_freezes_python_and_refuses_reads_as_a_graph_does(events):
    numbers = iter(range(3))
    counting = Graphed(lambda x: (x + next(numbers),), CPU, most=1)
    assert [counting(torch.zeros(()))[0] for _ in range(3)] == [0, 1, 1]
    reading = Graphed(lambda x: (x * x.item(),), CPU, most=1)
    reading(torch.ones(()))
    with pytest.raises(AssertionError):
        reading(torch.ones(()))


@pytest.mark.parametrize(
    ("preset", "process"), [("tiny", "continuous"), ("paper", "continuous"), ("tiny", "masked")]
)
def test_replayed_training_ends_with_the_plain_weights(events, preset, process):
    data = write_csv(Path("texts.csv"), 40)
    training = {"batch_tokens": 8, "accumulate": 2, "dropout": 0.1, "infill": 0.5, "save_every": 4}
    run = {"preset": preset, "process": process, "steps": 8, "device": "cpu"}
    for name, graphs in (("plain", False), ("replayed", True)):
        config = {"model": SMALL, "training": training | {"cuda_graphs": graphs}}
        guidekit.train(data, name, config=config, **run)
    assert events.count("replay") > events.count("record") > 1
    plain, replayed = (load_file(f"{n}/checkpoint.safetensors") for n in ("plain", "replayed"))
    torch.testing.assert_close(replayed, plain)


def texts(model, guidance):
    samples = guidekit.sample("joy", model=model, guidance=guidance, n=2, steps=4, length=6)
    return [sample.text for sample in samples]


@pytest.mark.parametrize("guidance", GUIDANCE)
def test_replayed_sampling_writes_the_plain_texts(events, bundled, guidance):
    model = guidekit.load_model(device="cpu")
    model.use_cuda_graphs()
    assert texts(model, guidance) == texts(bundled, guidance)
    assert "replay" in events


@pytest.fixture(params=["own", "adapter", "modernbert", "qwen"])
def masked_folder(request, networks, modernbert):
    pytest.importorskip("transformers", minversion="5")  # 4 reads the tokens, to warn of padding
    if request.param in ("modernbert", "qwen"):
        return modernbert if request.param == "modernbert" else networks.qwen
    start = {"init": modernbert} if request.param == "adapter" else {"process": "masked"}
    data = write_csv(Path("texts.csv"), 40)
    guidekit.train(data, "m", preset="tiny", steps=1, batch_tokens=32, device="cpu", **start)
    return "m"


def masked_texts(folder, device, cuda_graphs):
    options = {"model": folder, "context": "The moon.", "length": 4, "n": 2, "batch_size": 1}
    return [
        sample.text
        for order in ("random", "confidence")
        for sample in guidekit.sample(
            order=order, device=device, cuda_graphs=cuda_graphs, **options
        )
    ]


def test_replayed_masked_sampling_writes_the_plain_texts(events, masked_folder):
    assert masked_texts(masked_folder, "cpu", True) == masked_texts(masked_folder, "cpu", False)
    assert events.count("replay") > events.count("record") > 1


@pytest.mark.cuda
def test_on_a_gpu_masked_graphs_write_the_plain_texts(masked_folder):
    assert masked_texts(masked_folder, "cuda", True) == masked_texts(masked_folder, "cuda", False)


def test_graphs_are_refused_where_they_cannot_serve(cli, networks):
    Path("graphs.toml").write_text("[training]\ncuda_graphs = true\n")
    data = write_csv(Path("texts.csv"), 40)
    command = ("train", data, "-o", "m", "--config", "graphs.toml", "--device", "cpu")
    cli.refuses("need a CUDA device", *command, "--preset", "tiny")
    cli.refuses("guidekit's own denoisers", *command, "--init", networks.bert)
    assert not Path("m").exists()


@pytest.mark.cuda
@pytest.mark.parametrize("guidance", GUIDANCE)
def test_on_a_gpu_graphs_write_the_plain_texts(guidance):
    plain, replayed = (guidekit.load_model(device="cuda") for _ in range(2))
    replayed.use_cuda_graphs()
    assert texts(replayed, guidance) == texts(plain, guidance)


@pytest.mark.cuda
@pytest.mark.parametrize("process", ["continuous", "masked"])
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_on_a_gpu_graphs_train_to_the_plain_loss(process, compiled):
    data, losses = write_csv(Path("texts.csv")), []
    for graphs in ("false", "true"):
        options = f"cuda_graphs = {graphs}\ncompile = {compiled}\ndropout = 0.1"
        Path("run.toml").write_text(f"[training]\nsave_every = 20\n{options}\n")
        command = ["train", data, "-o", graphs, "--preset", "tiny", "--process", process]
        command += ["--config", "run.toml", "--steps", "60"]
        subprocess.run([sys.executable, "-m", "guidekit", *command], check=True)
        lines = Path(graphs, "metrics.jsonl").read_text().splitlines()
        losses.append([row["loss"] for row in map(json.loads, lines) if "loss" in row])
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
