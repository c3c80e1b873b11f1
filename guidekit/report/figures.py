"""Which figures a comparison gets, each as SVG and as PDF."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from guidekit.evaluation.cells import Cell
from guidekit.report.plots import MOST_LABELS, Plots, fix_layout

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "font.family": "sans-serif",
    "text.parse_math": False,
    "text.usetex": False,
    "lines.linewidth": 1.1,
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": False,
    "figure.autolayout": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "guidekit",
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
}
# name: its title, and its caption
_CAPTIONS = {
    "control_compute": (
        "Control against compute",
        "The FLOPs are of every network that a method calls, its judge too. A line joins a "
        "method's budgets or scales.",
    ),
    "control_similarity": (
        "Control against meaning kept",
        "One curve for each method, marked with its scales. Lower is better control, and further "
        "right is nearer to the source.",
    ),
    "control_fluency": (
        "Control against fluency",
        "One curve for each method, marked with its scales. Lower is better control. Read the "
        "two sides together: a text that repeats itself seems fluent, and has little variety.",
    ),
    "loss_by_scale": (
        "Mean loss against scale",
        "Lower is better. Dashed lines are methods with no scale, and an arrow stands for one "
        "that is off the axis. A scale means another thing in each method.",
    ),
    "loss_boxes": (
        "Losses of single texts",
        "Boxes hold the middle half of the texts, with a line at the median.",
    ),
    "histograms": (
        "Judged labels",
        f"How many texts have each probability of a label, for up to {MOST_LABELS} labels. Where "
        "there are targets, perfect control would match their grey shape.",
    ),
    "drift": (
        "Drift by step",
        "Mean distance to the nearest token's embedding, for each method at its highest scale. "
        "On the right, 0 is real text noised as much.",
    ),
    "cost": (
        "Cost",
        "A pass is one call of a network for one text. Seconds depend on the machine, and on "
        "what else it was doing.",
    ),
}
Draw = Callable[[Figure], None]


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes


def draw_figures(cells: list[Cell], about: dict[str, Any]) -> list[Picture]:
    """Each figure whose measures were taken. `about` gives their titles and roles."""
    with mpl.rc_context(STYLE):
        return [_picture(name, draw) for name, draw in drawings(cells, about)]


def drawings(cells: list[Cell], about: dict[str, Any]) -> Iterator[tuple[str, Draw]]:
    """The measures are chosen by their roles, and never by their names."""
    plots = Plots(cells, {name: shown["title"] for name, shown in about.items()})
    by_role = defaultdict(list)
    for name, shown in about.items():
        by_role[shown["role"]].append(name)

    controls = [*by_role["control"][:1], *by_role["loss"][:1]]
    against_compute = [("control_compute", partial(plots.against_compute, controls=controls))]
    if not (controls and any(cell.cost.get("flops") for cell in cells)):
        against_compute = []
    has_budget = any("budget" in cell.setting for cell in cells)
    yield from against_compute if has_budget else ()  # the page shows the first figure early

    if losses := by_role["loss"]:
        against = partial(plots.trade_off, loss=losses[0])
        if by_role["similarity"]:
            yield "control_similarity", partial(against, others=by_role["similarity"][:1])
        if by_role["fluency"] and by_role["variety"]:
            others = [by_role["fluency"][0], by_role["variety"][0]]
            yield "control_fluency", partial(against, others=others)
        if any(cell.scale is not None for cell in cells):
            yield "loss_by_scale", partial(plots.loss_by_scale, losses=losses)
        yield "loss_boxes", partial(plots.loss_boxes, losses=losses)
    yield from () if has_budget else against_compute
    if cells[0].judged.labels:
        yield "histograms", plots.histograms
    if any(cell.drift for cell in cells):
        yield "drift", plots.drift
    yield "cost", plots.cost


def _picture(name: str, draw: Draw) -> Picture:
    """The files hold no date, so that the same results give the same bytes."""
    figure, svg, pdf = Figure(layout="constrained"), io.BytesIO(), io.BytesIO()
    draw(figure)
    fix_layout(figure)
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(name, *_CAPTIONS[name], svg.getvalue(), pdf.getvalue())
