import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import guidekit
from guidekit.benchmark import (
    adapter,
    baselines,
    losses,
    masked,
    masked_baselines,
    operations,
    scaling,
    timing,
)
from guidekit.diffusion.randomness import Randomness
from guidekit.hooks.settings import Settings
from guidekit.models.continuous.denoiser import Architecture, Denoiser
from guidekit.models.continuous.model import ContinuousModel
from guidekit.sampling.batch import Batch
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import plans
from guidekit.sampling.requests import Requests
from guidekit.support.devices import has_onednn
from guidekit.training.denoiser import DenoiserTask
from guidekit.training.presets import merged
from guidekit_plugins.methods.cfg import CFG
from operations import recording
from stand_ins import SIZES


@pytest.mark.parametrize("predicts", ["tokens", "x0"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_count_of_operations_is_torchs_own(predicts, frozen):
    recipe = merged(
        "", Architecture, {"model": {"predicts": predicts}, "training": {"self_conditioning": 1}}
    )
    network = Denoiser(recipe.model, 4096, 4, 96)
    network.table.requires_grad_(not frozen)
    task, tokens = (
        DenoiserTask(ContinuousModel("", network, None, [], {}, True), None, recipe.sections()),
        torch.randint(4096, (1, 60)),
    )
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        task(tokens, torch.ones(1, 4), Randomness(tokens.device, 0)).sum().backward()
    ours = 60 * operations.training(recipe.model, 4096, 60, 1, frozen)
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_the_hand_written_loop_does_what_the_hooks_do(bundled):
    run = guidekit.Run(bundled, Settings(n=3, length=8, steps=5), [CFG(scale=3, memory="guided")])
    batch = list(plans(run, Requests(bundled, run.settings)))
    assert torch.equal(baselines.by_hand(run, batch, 3), denoise(Batch(run, batch)))


def test_bench_reports_the_ratios_of_the_rates_that_it_measures(cli, monkeypatch):
    known = {"ours": 600, "plain": 200, "ceiling": 6e9, "conditional": 900, "sentences": 1200}
    known |= {"hooks": 100, "by hand": 102, "int8": 800}

    def rates(works, *_):
        assert all(work() > 0 for work in works.values())
        return {name: known[name] for name in works}

    monkeypatch.setattr(timing, "rates", rates)
    monkeypatch.setattr(timing, "ceiling", lambda *_: lambda: 1)
    monkeypatch.setattr(operations, "training", lambda *_: 5e6)
    monkeypatch.setattr(operations, "forward", lambda *_, **__: 2e6)
    result = json.loads(cli("bench", "--preset", "tiny", "--seconds", 0, "--json").stdout)
    training, sampling = result["training"], result["sampling"]
    assert (training["share_of_ceiling"], training["times_the_baseline"]) == (0.5, 3)
    assert (sampling["share_of_ceiling"], sampling["cfg_over_conditioning"]) == (0.2, 1.5)
    assert sampling["times_the_baseline_on_sentences"] == pytest.approx(29)
    assert sampling["hooks_over_hand_written"] == 1.02


def test_no_kind_of_training_pass_is_first_compiled_on_the_clock(monkeypatch):
    passes = set()

    def watch(task):
        task.network.body.blocks[0].register_forward_pre_hook(
            lambda _, inputs: passes.add((inputs[0].shape[1], torch.is_grad_enabled()))
        )

    def clock_starts(*_):
        raise TimeoutError

    monkeypatch.setattr("guidekit.training.loop.compile_blocks", watch)
    monkeypatch.setattr("guidekit.support.devices._missing_compiler", lambda device: None)
    monkeypatch.setattr(timing, "ceiling", lambda *_: None)
    monkeypatch.setattr(timing, "rates", clock_starts)
    with pytest.raises(TimeoutError):
        guidekit.bench(preset="tiny", seconds=0, compile=True, device="cpu")
    assert passes == {(n, grad) for n in (8, 10, 12, 13, 15, 58) for grad in (False, True)}


@pytest.mark.parametrize(("preset", "tokens"), [("tiny", 98_304), ("paper", None)])
def test_a_gpu_is_timed_on_the_batches_that_train_would_choose(monkeypatch, preset, tokens):
    def stop(recipe, *_, **changes):
        raise TimeoutError(changes.get("batch_tokens"))

    monkeypatch.setattr("guidekit.training.batch_sizing.gpu_memory", lambda _: 80 * 2**30)
    monkeypatch.setattr("guidekit.benchmark.training._corpus", lambda *_: None)
    monkeypatch.setattr("guidekit.benchmark.training._trainer", stop)
    with pytest.raises(TimeoutError, match=str(tokens)):
        guidekit.bench(preset=preset, device="cpu")


def test_a_slow_spell_meets_all_contestants_alike(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def work(seconds):
        def once():
            clock.now += seconds * (3 if 2 < clock.now < 9 else 1)
            return 1

        return once

    speed = timing.rates({"quick": work(0.01), "slow": work(0.1)}, 10, torch.device("cpu"))
    assert speed["quick"] / speed["slow"] == pytest.approx(10, rel=0.03)
    assert speed["slow"] < 9


def masked_run(networks, temperature):
    model = guidekit.load_model(networks.bert, device="cpu")
    settings = Settings(n=3, length=6, context="The pan.", temperature=temperature)
    return model, *masked.planned(model, settings)


def test_the_hand_written_masked_loop_does_what_the_hooks_do(networks):
    model, run, batch = masked_run(networks, 0.7)
    assert torch.equal(masked_baselines.by_hand(model, run, batch, 2), denoise(Batch(run, batch)))


def test_the_usual_masked_sampler_writes_the_same_greedy_text(networks):
    model, run, batch = masked_run(networks, 0)
    assert torch.equal(masked_baselines.usual(model, run, batch, 2), denoise(Batch(run, batch)))


def test_bench_times_a_random_masked_network_with_no_download(cli, monkeypatch):
    import transformers as hf

    def rates(works, *_):
        assert all(work() > 0 for work in works.values())
        return {name: known[name] for name in works}

    def measured(*arguments):
        """Runs the command here, and takes its texts as its time."""
        return len(cli(*arguments[2:]).stdout.splitlines()), 1

    known = {"ours": 30, "plain": 20, "bf16": 50, "int8": 60, "hooks": 100, "by hand": 101}
    ids = dict.fromkeys((f"{x}_token_id" for x in ("pad", "bos", "eos", "cls", "sep")), 4)
    tiny = partial(hf.ModernBertConfig, vocab_size=50, **SIZES, **ids)
    monkeypatch.setattr(hf, "ModernBertConfig", tiny)
    monkeypatch.setattr(timing, "rates", rates)
    monkeypatch.setattr(scaling, "start_up", dict)
    monkeypatch.setattr(scaling, "_measured", measured)
    flags = ("--precision", "bf16", "--scaling", "--device", "cpu", "--json")
    result = json.loads(cli("bench", "--model", "random", *flags).stdout)
    sampling = result["sampling"]
    assert (sampling["times_the_baseline"], sampling["times_the_baseline_in_bf16"]) == (1.5, 2.5)
    assert sampling["hooks_over_hand_written"] == 1.01
    assert result["at_ten_times_the_size"]["sample_time"] == 10
    assert "validation_loss" not in result


@pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="no x86 CPU")
def test_int8_changes_the_bundled_models_loss_a_little(cli, monkeypatch):
    Path("a.txt").write_text("".join(f"Tom had {n} dogs, and loved them all.\n" for n in range(16)))
    monkeypatch.setattr(timing, "rates", lambda works, *_: dict.fromkeys(works, 1))
    flags = ("--precision", "int8", "--texts", "a.txt", "--device", "cpu", "--json")
    loss = json.loads(cli("bench", "--model", "builtin", *flags).stdout)["validation_loss"]
    assert 0 < abs(loss["rise_in_int8"]) < 0.05


@pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="no x86 CPU")
def test_an_adapters_training_is_timed_with_and_without_int8(networks, monkeypatch):
    def int8_products(works, *_):
        called = {name: [] for name in works}
        for name, work in works.items():
            with recording(called[name]):
                work()
        return {name: 1 + called[name].count("qlinear_pointwise") for name in works}

    monkeypatch.setattr(timing, "rates", int8_products)
    figures = adapter.measure(guidekit.load_model(networks.bert, device="cpu"), 0)
    assert figures["tokens_per_second"] == 1
    assert figures["gain_in_int8"] > 1


def test_a_rise_in_the_loss_is_taken_on_the_same_masks(networks):
    model, same, uniform = (guidekit.load_model(networks.bert) for _ in range(3))
    uniform.network.base.get_output_embeddings().register_forward_hook(lambda _, __, x: 0 * x)
    texts = ["The pan.", "The moon is near the star.", "The soup."]
    found = losses.measure(model, {"same": same, "uniform": uniform}, texts)
    assert (found["rise_in_same"], found["standard_error_in_same"]) == (0, 0)
    uniform_loss = torch.tensor(model.x0_size).log().item()
    assert found["nats"] + found["rise_in_uniform"] == pytest.approx(uniform_loss)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model builtin --preset tiny", "not both"),
        ("--texts a.txt", "need --model"),
        ("--model random --precision bf16 --texts a.txt", "for a trained model"),
        ("--cuda-graphs --device cpu", "on a CUDA device"),
        ("--precision fp8", "precision must be"),
    ],
)
def test_bench_refuses_flags_that_it_would_ignore(cli, flags, message):
    cli.refuses(message, "bench", *flags.split())
