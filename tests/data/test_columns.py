"""Targets and contexts, which are read in one pass."""

import subprocess
import sys
from pathlib import Path

import pytest

from guidekit import GuidekitError
from guidekit.data.columns import texts_and_targets
from guidekit.data.inputs import read_contexts, read_prompts, read_targets, read_texts
from guidekit.data.options import ReadOptions
from guidekit.data.sources import Source

WEIGHTS = {"joy": 0.25, "fear": 0.75}


def read(reader, name, content, **flags):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row[1] for row in reader(name, ReadOptions(**flags))]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", 'text,Target\nHi.,joy\nHo.,"joy=0.25,fear=0.75"\n', {}),
        ("a.json", '[{"Target": "joy"}, {"Target": {"joy": 0.25, "fear": 0.75}}]', {}),
        ("samples", '{"target": "joy"}\n{"target": {"joy": 0.25, "fear": 0.75}}', {}),
        ("a.txt", "joy\njoy=0.25,fear=0.75\n", {}),
        ("a.txt", "Target\njoy\njoy=0.25,fear=0.75\n", {}),
        ("a.jsonl", '{"label": 0}\n{"label": [0.25, 0.75]}', {"label_names": "joy,fear"}),
    ],
)
def test_a_target_is_a_name_or_weights(name, content, flags):
    assert read(read_targets, name, content, **flags) == ["joy", WEIGHTS]


def test_targets_may_have_a_column_for_each_label():
    content = "joy;fear\n0,25;0,75\n"
    assert read(read_targets, "a.csv", content, label_column=["joy", "fear"]) == [WEIGHTS]
    assert read(read_targets, "a.csv", content) == [WEIGHTS]


def read_for_eval(name, reading):
    with Source(name, reading).open() as table:
        for where, text, target, _ in texts_and_targets(table, reading):
            yield where, (text, target)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"target": {"toxic": 0}}\n{"target": {"toxic": 3, "rude": 0}}'),
        ("a.txt", "toxic=0\ntoxic=3,rude=0\n"),
        ("a.csv", "toxic,rude\n0,\n3,0\n"),
    ],
)
def test_a_targets_weights_stay_as_they_were_written(name, content):
    flags = {"label_column": ["toxic", "rude"]} if name == "a.csv" else {}
    assert read(read_targets, name, content, **flags) == [{"toxic": 0}, {"toxic": 3, "rude": 0}]


def test_a_text_for_eval_keeps_its_line_breaks_and_spaces():
    content = 'text,target\n" Dear  Al,\n\nHi. ",joy\n'
    assert read(read_for_eval, "a.csv", content) == [(" Dear  Al,\n\nHi. ", "joy")]


def test_counts_beside_texts_are_targets_or_not_as_a_flag_says():
    content = "text,joy,sadness\nA.,3,1\nB.,0,2\n"
    with pytest.raises(GuidekitError, match=r"'joy', 'sadness'.*--label-column none"):
        read(read_for_eval, "a.csv", content)
    targets = [("A.", {"joy": 3, "sadness": 1}), ("B.", {"joy": 0, "sadness": 2})]
    assert read(read_for_eval, "a.csv", content, label_column=["joy", "sadness"]) == targets
    assert read(read_for_eval, "a.csv", content, label_column="none") == [
        ("A.", None),
        ("B.", None),
    ]


@pytest.mark.parametrize("rows", [2, 300])
def test_a_row_of_totals_is_no_text(rows):
    content = "text,joy,sadness\n" + "A.,1,0\n" * rows + f"Total,{rows},0\n"
    for flags in ({}, {"label_column": ["joy", "sadness"]}):
        with pytest.raises(GuidekitError, match=f"row {rows + 2} holds the totals"):
            read(read_for_eval, "a.csv", content, **flags)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "A, b\nC\n"),
        ("a.txt", "{name}\nA, b\nC\n"),
        ("a.txt", "\ufeff\r\n{name}s \r\nA, b\r\nC"),
        ("a.csv", 'My list\n{name}\n"A, b"\nC\n'),
        ("a.csv", 'Made in May, by me\n\n{name}\n"A, b"\nC\n'),
        ("a.csv", '{name}s\n{name}\n"A, b"\nC\n'),
        ("a.json", '["A, b", "C"]'),
        ("a.json", '[\n "A, b",\n "C"\n]'),
        ("a.jsonl", '"A, b"\n"C"\n'),
        ("piped", '["A, b", "C"]\n'),
    ],
)
def test_a_list_gives_its_texts_and_no_header(name, content):
    assert read(read_contexts, name, content.format(name="Context")) == ["A, b", "C"]
    assert read(read_texts, name, content.format(name="text")) == ["A, b", "C"]
    assert read(read_for_eval, name, content.format(name="text")) == [("A, b", None), ("C", None)]


def test_a_line_that_may_be_a_header_is_kept_if_a_flag_says_so():
    with pytest.raises(GuidekitError, match=r"row 2 may be a header.*--no-header"):
        read(read_contexts, "a.txt", "Mine\ncontext\nA\n")
    with pytest.raises(GuidekitError, match=r"'review' may be a header or a label.*--no-header"):
        read(read_targets, "a.txt", "review\nnews\n")
    assert read(read_targets, "a.txt", "review\nnews\n", no_header=True) == ["review", "news"]
    assert read(read_texts, "a.txt", "Review.\nA\n") == ["Review.", "A"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("lines", [["Hi you"], ["Hi", "Ho", "Ha"], ["Да", "Нет"], ["あ"] * 4])
def test_wide_text_with_no_byte_order_mark_is_refused_with_the_flag(encoding, lines):
    content = "\n".join(lines).encode(encoding)
    with pytest.raises(GuidekitError, match=r"not UTF-8.*--encoding"):
        read(read_contexts, "a.txt", content)
    assert read(read_contexts, "a.txt", content, encoding=encoding) == lines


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
        (read_prompts, "a.csv", "prompt,template\nA,B ___\n", "row 2: .*and has both"),
        (read_prompts, "a.csv", "id,prompt\n1,A\n2,\n", "row 3: .*and has neither"),
        (read_prompts, "a.csv", "id,text\n1,A\n", "no prompt column.*--text-column"),
        (read_contexts, "a.jsonl", '{"prompt": "Hi"}', "no context column.*--text-column"),
    ],
)
def test_a_gap_is_refused_with_its_place(reader, name, content, message):
    with pytest.raises(GuidekitError, match=message):
        read(reader, name, content)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", 'Prompt,Template\n"Hi, Al",\n,A ___ B\n', {}),
        ("a.jsonl", '{"prompt": "Hi, Al"}\n{"template": "A ___ B"}', {}),
        ("a.txt", "\ufeffHi, Al\r\n\r\nA ___ B\r\n", {}),
        ("a.tsv", "id\topening\n1\tHi, Al\n2\tA ___ B\n", {"text_column": "opening"}),
    ],
)
def test_prompts_and_templates(name, content, flags):
    found = read(read_prompts, name, content, **flags)
    assert found == [{"prompt": "Hi, Al"}, {"template": "A ___ B"}]


def test_a_target_comes_before_the_rest_of_the_file_is_parsed():
    Path("a.jsonl").write_text('{"target": "joy"}\nnot JSON')
    assert next(read_targets("a.jsonl", ReadOptions())).value == "joy"


@pytest.mark.skipif(sys.platform == "win32", reason="no /dev/stdin")
def test_a_pipe_is_read_with_no_heavy_import():
    Path("a.csv").write_text("context\nHi\n")
    program = (
        "import sys; from guidekit.data.inputs import *;"
        "rows = *read_targets('/dev/stdin', ReadOptions()), *read_contexts('a.csv', ReadOptions());"
        "print(*(row[:2] for row in rows));"
        "print({'torch', 'pandas', 'datasets', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input='{"target": "joy"}', capture_output=True, text=True
    )
    assert done.stdout == "('/dev/stdin, row 1', 'joy') ('a.csv, row 2', 'Hi')\nset()\n"


def test_take_pops_only_the_readers_options():
    options = {"seed": 1, "label_column": "a/b", "text_column": 2, "encoding": None}
    reading = ReadOptions.take(options, "sample")
    assert options == {"seed": 1}
    assert reading.given() == {"text_column": "2", "label_column": ("a/b",)}
