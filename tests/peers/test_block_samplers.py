"""Each block-causal family against its own classes and sampler, on the networks of `seeded.py`.

| Network | Sampler |
| bd3lm | `BD3LMSampler` of ZHZisZZ/dllm at ca17675; its CFG was told to keep the chat template |
| llada2 | `LLaDA2Sampler` of that commit |
| sdar | `generate.py` of JetAstra/SDAR at c2041a8, with torch's kernels for flash-attn's |
| fast-dllm | `batch_sample` of Fast-dLLM at d259b48, at the threshold of its chat program |

They ran on transformers 4.57.1. SDAR has no greedy mode, so its draw was replaced by an argmax.
Fast-dLLM's class is the copy in wangziyannb/Fast-dLLM at 1aea573. In `recorded_blocks.json`,
`2:59+3:59` is a step that put token 59 at places 2 and 3, and `1>3:59` an opening of the second.
"""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import guidekit
from peers.seeded import BLOCK_CAUSAL, write_network

RECORDED = json.loads((Path(__file__).parent / "recorded_blocks.json").read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("peers")
    for name in BLOCK_CAUSAL:
        write_network(name, root / name)
    return root


def steps(model, **options):
    """For each text, what each step opened."""
    found = defaultdict(list)

    def observe(step, state):
        for index, row, opened in zip(step.indices, state, state != step.x_t, strict=True):
            found[index].append([f"{place}:{row[place]}" for place in opened.nonzero()[:, 0]])

    options = {"scale": 1, "n": 1, "device": "cpu", "precision": "fp32"} | options
    list(guidekit.sample(model=model, observers=[observe], **options))
    return [list(filter(None, text)) for text in found.values()]


@pytest.mark.parametrize("name", BLOCK_CAUSAL)
def test_greedily_each_step_opens_the_same_tokens(root, name):
    for peer in RECORDED["greedy"][name]:
        (ours,) = steps(root / name, **peer["options"])
        assert " ".join(map("+".join, ours)) == peer["steps"], peer["options"]


def test_a_last_block_that_is_cut_short_begins_as_the_whole_one_does(root):
    peer = RECORDED["greedy"]["llada2"][0]
    (ours,) = steps(root / "llada2", **peer["options"] | {"length": 15})
    assert [opening for (opening,) in ours[:5]] == peer["steps"].split()[:5]


@pytest.mark.parametrize(("options", "agrees"), [({}, True), ({"temperature": 2}, False)])
def test_at_sdars_defaults_each_opening_is_as_frequent_as_the_peers(root, options, agrees):
    peer, n = RECORDED["sdar at its defaults"], 200
    texts = steps(root / "sdar", n=n, **peer["options"], **options)
    counts = Counter(f"{i}>{one}" for text in texts for i, step in enumerate(text) for one in step)
    shares = {opening: count / peer["texts"] for opening, count in peer["counts"].items()}
    errors = [abs(counts[key] - n * p) / math.sqrt(n * p * (1 - p)) for key, p in shares.items()]
    assert (max(errors) < 4.5) == agrees
