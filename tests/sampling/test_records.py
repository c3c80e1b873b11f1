"""A row of output makes its texts again, or says why it cannot."""

import json
import shutil
from pathlib import Path

import pytest

import guidekit
from guidekit import GuidekitError

STORED = Path(__file__).parents[1] / "released/format1"
QUICK = {"model": STORED / "model", "steps": 2}


def rows_and_arguments(**options):
    rows = [
        json.loads(json.dumps(sample.record())) for sample in guidekit.sample(**QUICK | options)
    ]
    return rows, rows[0]["settings"]["arguments"]


def texts(**arguments):
    return [sample.text for sample in guidekit.sample(**arguments)]


def test_a_short_list_of_targets_is_recorded():
    rows, arguments = rows_and_arguments(targets=["space", {"space": 1, "kitchen": 3}])
    assert texts(**arguments) == [row["text"] for row in rows]


def test_a_long_list_of_targets_is_refused_with_a_remedy_that_works():
    rows, arguments = rows_and_arguments(targets=["space"] * 40)
    with pytest.raises(GuidekitError, match=r'give targets=\[row\["target"\] for row in rows\]'):
        texts(**arguments)
    arguments["targets"] = [row["target"] for row in rows]
    assert texts(**arguments) == [row["text"] for row in rows]


def test_what_json_cannot_hold_is_refused():
    from guidekit_plugins.methods.cfg import CFG

    _, arguments = rows_and_arguments(update=lambda x_t, *_: guidekit.Move(x_t, 0, 0))
    with pytest.raises(GuidekitError, match="an update rule of their own"):
        texts(**arguments)
    _, arguments = rows_and_arguments(guidance=type("Changed", (CFG,), {})())
    with pytest.raises(GuidekitError, match="an instance of Changed"):
        texts(**arguments)


def test_a_file_or_a_model_that_has_changed_is_refused():
    Path("t.jsonl").write_text('{"target": "space"}\n')
    shutil.copytree(STORED / "model", "m")
    _, arguments = rows_and_arguments(targets="t.jsonl", model="m")
    Path("t.jsonl").write_text('{"target": "kitchen"}\n')
    with pytest.raises(GuidekitError, match=r"t\.jsonl has changed"):
        texts(**arguments)
    guidekit.train(STORED / "corpus", "m", resume=True, steps=21)
    with pytest.raises(GuidekitError, match="m has changed"):
        texts(**arguments)
    assert len(texts(**arguments | {"digests": None})) == 1


def test_rows_record_the_target_that_steered_them():
    own = f"classifier:path={STORED / 'classifier'},target=space"
    rows, _ = rows_and_arguments(guidance=own)
    assert {row["target"]["space"] for row in rows} == {1}
    rows, _ = rows_and_arguments(guidance=["cfg", own])
    assert {row["target"]["space"] for row in rows} == {0, 1}
