import re
from dataclasses import asdict
from html import escape
from itertools import combinations
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure

from guidekit import About, Judged, Measure
from guidekit.evaluation.cells import PLAIN, REAL, UNCONDITIONAL, Cell, joined
from guidekit.evaluation.results import summarise
from guidekit.report import figures, latex, tables
from guidekit.report.decimals import decimals_for, number
from guidekit.report.page import render_page
from guidekit.report.writing import write_report

ODD = r"[a]_b --x 5% & $\input{y} <i>~^#"
ENVIRONMENT = {"torch": "2.0", "device": "cpu"}
ABOUT = {
    "miss": asdict(About("Miss", role="loss")),
    "kept": asdict(About("Kept", role="similarity")),
}
# Each row's method, scale and mean loss. Only `near` is too close to plain conditioning to tell.
ROWS = [
    (UNCONDITIONAL, None, 1.2),
    (PLAIN, None, 0.05),
    (ODD, 1, 0.02),
    (ODD, 2, 0.02),
    (ODD, 3, 0.02),
    ("near", 1, 0.0501),
]


def comparison(n=24, seeds=(0, 1)):
    """Results and cells, as `compare` hands them to the report."""

    def cell(method, scale, loss, seed):
        noise = 0.005 * np.resize([1, -1] if method == PLAIN else [-1, 1], n)
        measures = {"miss": Measure(loss + 0.002 * seed + noise), "kept": Measure(0.6 + noise)}
        judged = Judged([f"text {i}" for i in range(n)], np.ones((n, 1)), np.ones((n, 1)), ["a"])
        sources = [f"<source {i}>" for i in range(n)]
        file = f"samples/{seed}-{scale}-{loss}.jsonl"
        extras = {"cost": {"seconds": 1}, "sources": sources, "environment": ENVIRONMENT}
        return Cell(method, scale, judged, measures, file, **extras)

    cells = [joined({seed: cell(*row, seed) for seed in seeds}) for row in ROWS]
    plugin = {"name": "tilt", "origin": "tilt.py", "version": None}
    plugin |= {"options": {"levels": [1.0, 0.5], "word": ODD}, "weights": {"scorer": "5c0"}}
    model = {"name": "m", "family": None, "digest": "d16e57"}
    methods = [{"model": model, "settings": {"steps": 7}, "plugins": [plugin]}] * len(cells)
    cells.append(Cell(REAL, None, cells[0].judged, {}))
    settings = {
        "n": n,
        "seeds": list(seeds),
        "model": ODD,
        "scored_by": "j",
        "unit": None,
        "notes": [],
    }
    results = summarise(cells, settings, ABOUT)
    results["repeat"] = {"command": "guidekit compare out/repeat.toml", "spec": f"n = {n}"}
    results["provenance"] = {
        "environment": ENVIRONMENT,
        "methods": methods,
        "judges": [{"name": "j", "labels": ["a"], "digest": "70d6e"}],
        "metrics": [],
        "files": {"tilt.py": "f11e"},
    }
    return results | {"report": "out/report.html"}, cells


def drawn(name):
    results, cells = comparison()
    with mpl.rc_context(figures.STYLE):
        figure = Figure(layout="constrained")
        dict(figures.drawings(cells, results["about"]))[name](figure)
    return figure.axes[0]


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([0.126, 0.0147, 0.0099], ["0.1260", "0.0147", "0.0099"]),
        ([90.4, 273.2, 1641.0], ["90", "273", "1,641"]),
        ([0, 0, -0.0], ["0.00"] * 3),
        ([2e-6, -1e-9, 3e-6], ["0.00000200", "0.00000000", "0.00000300"]),
    ],
)
def test_a_column_has_one_number_of_decimals(values, shown):
    assert [number(value, decimals_for(values)) for value in values] == shown


def test_every_table_gives_a_measure_the_same_decimals():
    results, _ = comparison()
    for rows in (tables.cell_rows, tables.difference_rows, tables.seed_rows):
        text = " ".join(f"{row[1].main} {row[1].below}" for row in rows(results, ["miss"])[1:])
        assert {len(digits) for digits in re.findall(r"\.(\d+)", text)} == {4}
    assert tables.seed_rows(results, ["miss"])[2][1][:2] == ("0.0014", "0.0500 to 0.0520")


def test_measurable_differences_are_marked_everywhere(capsys):
    results, cells = comparison()
    tables.print_comparison(results)
    page, tex = render_page(results, cells, []), latex.render_tables(results)
    values, differences = ["1.2010"] + ["0.0210"] * 3, ["-0.0300"] * 3 + ["+0.0301"]

    def plain(text):
        return text.replace("$-$", "-").replace("−", "-")

    printed = capsys.readouterr().out
    assert re.findall(r"\* (\S+)", printed) == values + differences
    assert re.findall(r'>([^>]+)<span class="mark">', plain(page)) == values + differences
    assert re.findall(r"(\S+)\\rlap", plain(tex["table.tex"])) == values
    assert re.findall(r"(\S+)\\rlap", plain(tex["differences.tex"])) == differences
    for text in (printed, page, tex["table.tex"]):
        assert "marks a measurable difference from plain conditioning" in text


def test_few_texts_get_no_marks_and_the_reason(capsys):
    tables.print_comparison(comparison(n=4)[0])
    printed = capsys.readouterr().out
    assert "*" not in printed
    assert "that takes 10 inputs" in printed


def test_a_users_text_stays_text_in_latex():
    spelt = (
        r"{[}a{]}\_b -\/-x 5\% \& \$\textbackslash{}input\{y\} "
        r"\textless{}i\textgreater{}\textasciitilde{}\textasciicircum{}\#"
    )
    table = latex.render_tables(comparison()[0])["table.tex"]
    assert table.count(spelt) == 4  # in the caption, and at three scales
    assert r"\input" not in table


def test_the_page_shows_sources_and_what_made_it_as_text():
    results, cells = comparison()
    results["cells"][0]["seeds"][1]["environment"] = ENVIRONMENT | {"torch": "1.9"}
    results["cells"][1]["seeds"][0]["environment"] = None
    page = render_page(results, cells, [])
    assert re.search(r"&lt;source 3&gt;</td>\s*<td>text 3</td>", page)
    assert "<i>" not in page
    assert f"levels=1/0.5, word={escape(ODD)}" in page
    for stated in ("steps=7", "d16e57", "5c0", "70d6e", "f11e", "out/repeat.toml", "n = 24"):
        assert stated in page
    assert "with torch 1.9: samples/1-None-1.2.jsonl." in page
    assert "not recorded: samples/0-None-0.05.jsonl." in page


def test_a_far_unconditional_row_is_written_above_the_plot_against_scale():
    axes = drawn("loss_by_scale")
    assert 0.05 < axes.get_ylim()[1] < 0.06
    assert axes.get_title("right") == "↑ unconditional: 1.2010"


def test_the_scales_of_points_in_one_place_are_all_readable():
    axes = drawn("control_similarity")
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Kept", "Miss")
    labels = [text for text in axes.texts if text.get_text()]
    assert [label.get_text() for label in labels] == ["1", "2", "3"]
    boxes = [label.get_window_extent() for label in labels]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_boxes_are_of_single_texts_under_every_seed():
    whiskers_end = max(line.get_xdata().max(initial=0) for line in drawn("loss_boxes").lines)
    assert whiskers_end == pytest.approx(1.2 + 0.002 + 0.005)


def test_figures_are_written_in_both_formats_and_no_stale_table_stays(monkeypatch):
    every = figures.drawings
    monkeypatch.setattr(figures, "drawings", lambda *given: list(every(*given))[:1])
    write_report(Path(), *comparison())
    pdf = Path("figures/control_similarity.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    assert "Kept</text>" in Path("figures/control_similarity.svg").read_text(encoding="utf-8")
    assert Path("seeds.tex").exists()

    monkeypatch.setattr(figures, "drawings", lambda *_: [])
    write_report(Path(), *comparison(seeds=[0]))
    assert {path.name for path in Path().glob("*.tex")} == {"table.tex", "differences.tex"}
