import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import guidekit
from guidekit.benchmark import baselines, operations, timing
from guidekit.models.denoiser import Denoiser
from guidekit.sampling.loop import denoise
from guidekit.sampling.plan import plans
from guidekit.sampling.settings import Settings
from guidekit.sampling.step import Step
from guidekit.training.denoiser import DenoiserTask
from guidekit.training.presets import merged
from guidekit.training.task import Randomness
from guidekit_plugins.methods.cfg import CFG


@pytest.mark.parametrize("predicts", ["tokens", "x0"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_count_of_operations_is_torchs_own(predicts, frozen):
    recipe = merged("", {"model": {"predicts": predicts}, "training": {"self_conditioning": 1}})
    network = Denoiser(recipe.model, 4096, 4, 96)
    network.table.requires_grad_(not frozen)
    task, tokens = (
        DenoiserTask(network, None, None, recipe.sections()),
        torch.randint(4096, (1, 60)),
    )
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        task(tokens, torch.ones(1, 4), Randomness(tokens.device, 0)).sum().backward()
    ours = 60 * operations.training(recipe.model, 4096, 60, 1, frozen)
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_the_hand_written_loop_does_what_the_hooks_do(bundled):
    run = guidekit.Run(bundled, Settings(n=3, length=8, steps=5), [CFG(scale=3, memory="guided")])
    batch = list(plans(run, None, None)[1])
    assert torch.equal(baselines.by_hand(run, batch, 3), denoise(Step(run, batch)))


def test_bench_reports_its_ratios(cli):
    result = json.loads(cli("bench", "--preset", "tiny", "--seconds", 0, "--json").stdout)
    for section in ("training", "sampling"):
        figures = result[section]
        operations_a_second = figures["tokens_per_second"] * figures["mflop_per_token"] / 1000
        assert figures["share_of_ceiling"] == pytest.approx(
            operations_a_second / figures["ceiling_gflops"]
        )


def test_no_kind_of_training_pass_is_first_compiled_on_the_clock(monkeypatch):
    passes = set()

    def watch(task):
        task.network.body.blocks[0].register_forward_pre_hook(
            lambda _, inputs: passes.add((inputs[0].shape[1], torch.is_grad_enabled()))
        )

    def clock_starts(*_):
        raise TimeoutError

    monkeypatch.setattr("guidekit.training.loop.compile_blocks", watch)
    monkeypatch.setattr("guidekit.benchmark.bench.rates", clock_starts)
    with pytest.raises(TimeoutError):
        guidekit.bench(preset="tiny", seconds=0, compile=True, device="cpu")
    assert passes == {(n, grad) for n in (8, 10, 12, 13, 15, 58) for grad in (False, True)}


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
