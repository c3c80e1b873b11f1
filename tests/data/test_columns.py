"""Targets and contexts, which are read in one pass."""

import subprocess
import sys
from pathlib import Path

import pytest

from guidekit import GuidekitError
from guidekit.data.columns import read_contexts, read_targets
from guidekit.data.options import Reading

WEIGHTS = {"joy": 0.25, "fear": 0.75}


def read(reader, name, content, **flags):
    Path(name).write_bytes(content.encode())
    return [value for _, value in reader(name, Reading(**flags))]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", 'text,Target\nHi.,joy\nHo.,"joy=0.25,fear=0.75"\n', {}),
        ("a.json", '[{"Target": "joy"}, {"Target": {"joy": 0.25, "fear": 0.75}}]', {}),
        ("samples", '{"target": "joy"}\n{"target": {"joy": 0.25, "fear": 0.75}}', {}),
        ("a.txt", "joy\njoy=0.25,fear=0.75\n", {}),
        ("a.jsonl", '{"label": 0}\n{"label": [0.25, 0.75]}', {"label_names": "joy,fear"}),
    ],
)
def test_a_target_is_a_name_or_weights(name, content, flags):
    assert read(read_targets, name, content, **flags) == ["joy", WEIGHTS]


def test_targets_may_have_a_column_for_each_label():
    content = "joy;fear\n0,25;0,75\n"
    assert read(read_targets, "a.csv", content, label_column=["joy", "fear"]) == [WEIGHTS]
    assert read(read_targets, "a.csv", content) == [WEIGHTS]


def test_a_context_stays_as_it_was_typed():
    content = 'id,Context\n1," Two  lines,\r\ne\u0301 "\n2,NA\n'
    assert read(read_contexts, "a.csv", content) == [" Two  lines,\r\ne\u0301 ", "NA"]


@pytest.mark.parametrize(
    ("reader", "name", "content", "message"),
    [
        (read_targets, "a.jsonl", '{"target": "a"}\n{}', "row 2: the field 'target' is missing"),
        (read_targets, "a.csv", "text,mood\nHi.,joy\n", "no target column.*--label-column"),
        (read_contexts, "a.csv", "id,context\n1,Hi\n2, \n", "row 3: the context is empty"),
        (read_contexts, "a.csv", 'context\nHi\n""\n', "row 3: the context is empty"),
        (read_contexts, "a.jsonl", '{"prompt": "Hi"}', "no context column.*--text-column"),
    ],
)
def test_a_gap_is_refused_with_its_place(reader, name, content, message):
    with pytest.raises(GuidekitError, match=message):
        read(reader, name, content)


def test_a_target_comes_before_the_rest_of_the_file_is_parsed():
    Path("a.jsonl").write_text('{"target": "joy"}\nnot JSON')
    assert next(read_targets("a.jsonl", Reading())) == ("a.jsonl, row 1", "joy")


@pytest.mark.skipif(sys.platform == "win32", reason="no /dev/stdin")
def test_a_pipe_is_read_with_no_heavy_import():
    Path("a.csv").write_text("context\nHi\n")
    program = (
        "import sys; from guidekit.data.columns import *;"
        "print(*read_targets('/dev/stdin', Reading()), *read_contexts('a.csv', Reading()));"
        "print({'torch', 'pandas', 'datasets', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input='{"target": "joy"}', capture_output=True, text=True
    )
    assert done.stdout == "('/dev/stdin, row 1', 'joy') ('a.csv, row 2', 'Hi')\nset()\n"


def test_take_pops_only_the_readers_options():
    options = {"seed": 1, "label_column": "a/b", "text_column": 2, "encoding": None}
    reading = Reading.take(options, "sample")
    assert options == {"seed": 1}
    assert reading.given() == {"text_column": "2", "label_column": ("a/b",)}
