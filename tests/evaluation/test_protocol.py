"""What a paper's table needs: inputs, grids, budgets, tuning, and rows from elsewhere."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import guidekit
from guidekit import GuidekitError, Measure
from guidekit.evaluation.budget import largest_within
from guidekit.evaluation.measure import estimate, pooled
from guidekit.hooks.sample import Sample

OPENINGS = [
    f"{start} {noun}" for start in ("The", "A", "My") for noun in ("moon", "pan", "star", "pot")
]


@pytest.fixture
def compare(toy, scorers, monkeypatch):
    monkeypatch.setattr("guidekit.report.figures.draw_figures", lambda *_: [])
    rows = [{"prompt": text, "reference": f"was {n}"} for n, text in enumerate(OPENINGS)]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"model": toy.model, "judge": scorers.toy, "steps": 2, "metrics": "control"}
    options |= {"prompts": "in.jsonl", "length": 8, "output": "out"}
    return lambda **more: guidekit.compare(**options | more)


def read_rows(name):
    return [json.loads(line) for line in Path("out", name).read_text().splitlines()]


def read_table(name):
    return list(csv.DictReader(Path("out", name).read_text().splitlines()))


def names(results):
    return [cell["name"] for cell in results["cells"]]


@pytest.mark.parametrize("inputs", [10, 30])
def test_intervals_cover_95_percent_where_an_inputs_texts_are_dependent(inputs):
    rng, numbers = np.random.default_rng(0), np.arange(inputs).repeat(20)

    def covers(measure):
        found = estimate(measure)
        return found["low"] < 0 < found["high"]

    trials = [
        Measure(rng.normal(size=inputs)[numbers] + rng.normal(size=len(numbers)))
        for _ in range(3000)
    ]
    assert np.mean([covers(pooled([own], numbers)) for own in trials]) == pytest.approx(
        0.95, abs=0.02
    )
    assert np.mean([covers(own) for own in trials[:50]]) < 0.7  # if texts counted as independent


def test_compare_and_eval_agree_on_a_file_with_several_texts_for_each_input(compare, scorers):
    metrics = [*scorers.metrics, "match"]
    results = compare(methods="cfg", per_input=3, target="space", metrics=metrics)
    cell = results["cells"][-1]
    rows = read_rows(cell["samples"])
    assert [row["input"]["reference"] for row in rows[2:4]] == ["was 0", "was 1"]
    assert {row["target"]["space"] for row in rows} == {1}

    found = guidekit.evaluate(Path("out", cell["samples"]), judge=scorers.toy, metrics=metrics)
    for name, interval in found["intervals"].items():
        own = cell["measures"][name]
        assert [found[name], *interval] == pytest.approx(
            [own["value"], own["low"], own["high"]], rel=1e-4
        )
    assert "3 texts for each of 12 inputs" in Path("out/table.tex").read_text()


def test_distinct_n_is_counted_within_each_input_and_without_given_words():
    texts = ["Hi a b c", "Hi a b d", "Ho a a a", "Ho b"]
    rows = [{"text": text, "prompt": text[:2]} for text in texts]
    found = guidekit.evaluate(rows, per_input=2, metrics="variety", judge="./not-needed")
    expected = [(4 / 6 + 2 / 4) / 2, (3 / 4 + 1 / 2) / 2, 1]
    assert [found[f"distinct_{n}"] for n in (1, 2, 3)] == pytest.approx(expected)
    assert found["judge"] is None


@pytest.mark.parametrize(
    ("text", "reference", "exact", "number"),
    [
        (" Paris\n", "Paris", 1, None),
        ("paris", "Paris", 0, None),
        ("NYC", ["New York", "NYC"], 1, None),
        ("72", 72.0, 1, 1),
        ("2 + 3 is 1,250.00.", "So #### 1250", 0, 1),
        ("Pages 3-5", "5", 0, 1),
        ("It is -5", "5", 0, 0),
        ("1,2,3", "3", 0, 1),
        ("None", 0, 0, 0),
    ],
)
def test_match_by_hand(text, reference, exact, number):
    rows = [{"text": text, "Reference": reference}, {"text": "No reference, so it is not counted."}]
    found = guidekit.evaluate(rows, metrics="match")
    assert (found["match"], found.get("match_number")) == (exact, number)


def test_no_judge_is_loaded_that_nothing_needs(compare, networks):
    options = {"judge": "./nowhere", "methods": "cfg", "metrics": ["variety", "match"], "n": 2}
    assert compare(**options)["provenance"]["judges"] == []
    unlabelled = compare(**options | {"metrics": "variety"}, model=networks.bert, output="bare")
    assert names(unlabelled) == ["no guidance", "cfg @ 2"]


def test_a_grid_has_every_combination_and_baselines_at_each_sampler_setting(compare):
    vary = ["temperature=0.5,1", "cfg.rescale=0,0.5"]
    results = compare(methods=["cfg", "apg --temperature 2"], vary=vary, n=2)
    table = [
        (row["method"], row["temperature"], row["cfg.rescale"]) for row in read_table("results.csv")
    ]
    assert table == [
        *[(name, t, "") for name in ("unconditional", "plain conditioning") for t in ("0.5", "1")],
        *[("cfg", t, rescale) for t in ("0.5", "1") for rescale in ("0", "0.5")],
        ("apg --temperature 2", "", ""),
    ]
    last_cfg = results["cells"][-2]
    assert last_cfg["reference"] == "plain conditioning (temperature=1)"
    recorded = read_rows(last_cfg["samples"])[0]["settings"]["arguments"]
    assert (recorded["temperature"], recorded["guidance"][0]["rescale"]) == (1, 0.5)
    assert names(guidekit.compare("out/repeat.toml", output="out")) == names(results)


@pytest.mark.parametrize("cost", [lambda k: 3 * k + 1, lambda k: 9 * k**0.5, lambda k: min(k, 9)])
@pytest.mark.parametrize("allowed", [0.5, 10, 40, 1000])
def test_the_search_finds_the_largest_k(cost, allowed):
    expected = max((k for k in range(2, 257) if cost(k) <= allowed), default=2)
    assert largest_within(cost, allowed, range(2, 257)) == expected


def test_a_budget_gives_each_method_the_largest_k_within_it(compare):
    methods = ["best-of", "cfg --guidance best-of", "cfg --guidance neighbours", "best-of:k=9"]
    compare(methods=methods, budget="3,5", n=3)
    _, plain, *rows = read_table("results.csv")
    assert [row["budget"] for row in rows] == ["3", "5", "3", "5", "", ""]
    for row in rows[:4]:
        ratio, k = float(row["flops"]) / float(plain["flops"]), int(row["k"])
        assert ratio <= float(row["budget"]) < ratio * (k + 1) / k or k == 1
    assert "best-of:k=9 is over the budget" in Path("out/report.html").read_text()


def test_a_k_that_its_trial_made_too_large_is_lowered(compare, monkeypatch):
    trial = guidekit.evaluation.cache.mean_flops

    def too_cheap(folder, job):
        return trial(folder, job) * (0.5 if job.row.k else 1)

    monkeypatch.setattr("guidekit.evaluation.cache.mean_flops", too_cheap)
    _, plain, best = compare(methods="best-of", budget=4, n=2)["cells"]
    assert 2 < best["cost"]["flops"] / plain["cost"]["flops"] <= 4


def test_tuning_chooses_on_some_inputs_and_reports_on_the_others(compare):
    Path("mine.py").write_text(
        "import guidekit\n"
        "class Size(guidekit.Metric):\n"
        "    def measure(self, judged):\n"
        "        return {'size': guidekit.Measure([len(text) for text in judged.texts])}\n"
        "def metrics(): return [Size]\n"
    )
    options = {"methods": "cfg", "plugins": "mine.py", "metrics": "size", "tune": 0.25}
    with pytest.raises(GuidekitError, match="as min:size or max:size"):
        compare(vary="length=7,20", by="size", **options)
    results = compare(vary="length=7,20", by="max:size", **options)
    assert [cell["setting"] for cell in results["cells"]] == [{"length": "20"}] * 3
    assert [row["chosen"] for row in read_table("tuning.csv")] == ["False", "True"] * 3

    tuned = read_rows(results["tuning"]["tried"][-1]["samples"])
    reported = read_rows(results["cells"][-1]["samples"])
    assert len(tuned) == 3
    assert sorted(row["prompt"] for row in tuned + reported) == sorted(OPENINGS)
    assert tuned[0]["seed"] != reported[0]["seed"]
    shortest = compare(vary="length=7,20", by="min:size", **options)
    assert shortest["cells"][-1]["setting"] == {"length": "7"}


def test_a_spec_files_protocol_serves_other_methods(compare):
    Path("spec.toml").write_text(
        "methods = ['best-of']\nbudget = 4\ntune = 0.5\nby = 'mse'\nvary.best-of.k = [2, 3]\n"
    )
    results = compare(spec="spec.toml", methods="apg")
    assert (names(results)[-1], results["settings"]["n"]) == ("apg @ 2.5", 6)


def test_texts_from_a_file_are_scored_as_the_row_that_wrote_them(compare, scorers):
    options = {"per_input": 2, "metrics": scorers.metrics}
    ours = compare(methods="cfg", **options)["cells"][-1]
    ends = [row["text"].removeprefix(row["prompt"]) for row in read_rows(ours["samples"])]
    Path("ends.jsonl").write_text("".join(json.dumps({"text": end}) + "\n" for end in ends))
    texts = {"same": str(Path("out", ours["samples"])), "ends": "ends.jsonl"}
    results = compare(texts=texts, **options)
    same, from_ends = results["cells"][-2:]
    for name in ("mse", "perplexity", "distinct_2"):
        assert same["measures"][name] == from_ends["measures"][name] == ours["measures"][name]
    assert (same["cost"]["flops"], from_ends["cost"]) == (ours["cost"]["flops"], {})
    assert "24 texts of ends did not begin with their prompt" in results["settings"]["notes"][0]


def test_a_row_may_be_a_model_that_lacks_the_labels(compare, networks):
    methods = [f"--model {networks.bert}", f"best-of:k=2 --model {networks.bert}"]
    cells = compare(methods=methods, n=2)["cells"]
    assert all("mse" in cell["measures"] for cell in cells)
    assert cells[3]["cost"]["judge_passes"] == 2


def test_a_method_may_steer_by_the_models_label_and_be_measured_by_the_judges(compare, scorers):
    options = {"judge": scorers.sentiment, "target": "negative", "n": 2}
    cell = compare(methods="cfg --target space", **options)["cells"][-1]
    rows = read_rows(cell["samples"])
    assert rows[0]["target"]["space"] == 1
    negative = guidekit.load_judge(scorers.sentiment).score([row["text"] for row in rows])[:, 0]
    assert cell["measures"]["mse"]["value"] == pytest.approx(
        ((1 - negative) ** 2).mean().item(), rel=1e-4
    )


def test_a_stop_within_a_row_keeps_its_texts(compare, networks, monkeypatch):
    options = {"model": networks.bert, "methods": "cfg", "metrics": "variety", "batch_size": 2}
    record, made = Sample.record, []

    def stopping(sample):
        made.append(sample.index)
        if len(made) == 5:
            raise KeyboardInterrupt
        return record(sample)

    monkeypatch.setattr(Sample, "record", stopping)
    with pytest.raises(KeyboardInterrupt):
        compare(**options)
    resumed, unbroken = compare(**options), compare(**options, output="whole")
    assert made[:7] == [0, 1, 2, 3, 4, 4, 5]
    assert [c["measures"] for c in resumed["cells"]] == [c["measures"] for c in unbroken["cells"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "temperature"}, "needs a name and a value"),
        ({"vary": "seed=1,2"}, "'seed' cannot be varied"),
        ({"vary": "temperature=1,hot"}, "temperature must be"),
        ({"vary": "cfg.scael=1,2"}, "no option 'scael'"),
        ({"vary": "apg.scale=1,2"}, "no row has it"),
        ({"vary": {"eta": list(np.linspace(0, 1, 11)), "steps": [*range(1, 11)]}}, "over 100 rows"),
        ({"budget": 0.5}, "budget must be"),
        ({"budget": 4}, "needs a method whose k is not given"),
        ({"tune": 0.5}, "tune and by go together"),
        ({"tune": 0.5, "by": "mse"}, "nothing to choose among"),
        ({"tune": 0.01, "by": "mse", "scales": "1,2"}, "leaves none to tune on"),
        ({"tune": 0.5, "by": "bleu", "scales": "1,2"}, "no measure 'bleu'; measures: mse"),
        ({"texts": "a=short.txt"}, "has 1 texts, and the inputs need 12"),
        ({"texts": "a=other.csv", "n": 1}, "its prompt is not that of the input"),
        ({"texts": "cfg=short.txt", "n": 1}, "another row is named cfg"),
        ({"metrics": "match", "prompts": None}, "match needs a column named reference"),
        ({"target": "fear"}, "no label 'fear'"),
        ({"per_input": 10_000}, "over the limit of 100,000"),
    ],
)
def test_a_bad_comparison_is_refused_before_any_sampling(compare, options, message):
    Path("short.txt").write_text("One.\n")
    Path("other.csv").write_text("text,prompt\nA b,A\n")
    with pytest.raises(GuidekitError, match=message):
        compare(methods="cfg", **options)
    assert not Path("out").exists()
