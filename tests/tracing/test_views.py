"""The page and the terminal view, as `sample` gives them."""

import html
import json
import re
import sys
from pathlib import Path

import pytest

import guidekit
from guidekit import Guidance, Trace

HOSTILE = "</script><!--<b>[red]\x1b[2J"
QUICK = ("sample", "-n", 2, "--steps", 2, "--length", 4)
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE_ABOVE = "\x1b[?25l", "\x1b[?25h", "\x1b[1A\x1b[2K"


class Interrupt(Guidance):
    def weight(self, step):
        if step.indices == [1] and step.index == 3:
            raise KeyboardInterrupt


def data_of(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def viewed(watch=False, trace=None, **arguments):
    return list(guidekit.sample(watch=watch, trace=trace, **arguments))


def last_view(drawn):
    """The lines that were drawn last, without their colours."""
    view = drawn[drawn.rindex("step ") : drawn.rindex(SHOW_CURSOR)]
    return re.sub(r"\x1b\[[\d;]*m", "", view).splitlines()


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Call it to make standard error a terminal of 40 columns and 10 lines."""

    def begin():
        for name, value in {"COLUMNS": "40", "LINES": "10", "TERM": "xterm"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)

    return begin


def test_into_a_pipe_only_the_texts_are_printed(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    plain = cli(*QUICK, "--json")
    assert cli(*QUICK, "--json", "--watch", "--trace", "t.html").output == plain.output

    cli(*QUICK, "--watch", "--trace", "t.html", "-o", "out.jsonl")
    assert Path("out.jsonl").read_text() == plain.stdout
    texts = data_of(Path("t.html").read_text())["texts"]
    rows = map(json.loads, plain.stdout.splitlines())
    assert [text["final"] for text in texts] == [row["text"] for row in rows]
    assert all(text["attempts"][0]["chosen"] for text in texts)


def test_a_path_is_checked_before_the_model_is_loaded(cli):
    Path("mine.html").write_text("<!doctype html><p>Mine")
    Path("folder.html").mkdir()
    command = ("sample", "--model", "folder.html", "--trace")
    cli.refuses("mine.html exists and is no earlier trace", *command, "mine.html")
    cli.refuses("must end in .html", *command, "targets.jsonl")
    cli.refuses("not a plain file", *command, "folder.html")
    cli.refuses("not a folder open to writing", *command, "mine.html/t.html")
    cli.refuses("-o and --trace both name", *command, "t.html", "-o", "./t.html")
    assert Path("mine.html").read_text() == "<!doctype html><p>Mine"


def test_users_text_stays_text_on_the_page_and_in_a_notebook(bundled):
    trace = Trace()
    list(guidekit.sample(model=bundled, prompt=HOSTILE, n=1, steps=2, observers=[trace]))
    page = trace.html()
    assert (page.count("</script>"), page.count("<!--"), page.count("\x1b")) == (2, 1, 0)
    assert not re.search(r"https?:|\bsrc=|url\(|innerHTML", page)
    tokens = data_of(page)["texts"][0]["attempts"][0]["frames"][0]["tokens"]
    assert "".join(token[0] for token in tokens).startswith(r" </script><!--<b>[red]\x1b[2J")

    framed = trace._repr_html_()
    assert re.findall(r"<(\w+)", framed) == ["div", "iframe"]
    assert html.unescape(re.search('srcdoc="([^"]*)"', framed)[1]) == page


def test_users_text_stays_text_in_the_terminal(bundled, terminal, capsys):
    terminal()
    viewed(watch=True, model=bundled, prompt=HOSTILE, n=1, steps=1)
    drawn = capsys.readouterr().err
    assert "\x1b[2J" not in drawn
    assert r"</script><!--<b>[red]\x1b[2J" in last_view(drawn)[1]


def test_more_texts_than_lines_never_scroll_the_terminal(exact_masked, terminal, capsys):
    terminal()
    samples = viewed(watch=True, model=exact_masked, n=30)
    printed, drawn = capsys.readouterr()
    lines = last_view(drawn)
    assert not printed and "░" in drawn
    assert [line.split(maxsplit=1)[1] for line in lines[1:7]] == [s.text for s in samples[:6]]
    assert lines[7] == "and 24 more in this batch" and len(lines) == 9
    assert max(map(len, lines)) <= 38


def test_an_interruption_erases_the_view_and_keeps_the_page(exact, terminal, capsys):
    terminal()
    with pytest.raises(KeyboardInterrupt):
        viewed(True, "t.html", model=exact, guidance=Interrupt(), steps=5, batch_size=1)
    drawn = capsys.readouterr().err
    assert drawn.count(HIDE_CURSOR) == drawn.count(SHOW_CURSOR) == 2
    assert drawn.endswith(SHOW_CURSOR + "\r" + ERASE_LINE_ABOVE * len(last_view(drawn)))

    attempts = [text["attempts"][0] for text in data_of(Path("t.html").read_text())["texts"]]
    assert [(len(a["frames"]), a["finished"]) for a in attempts] == [(5, True), (3, False)]
