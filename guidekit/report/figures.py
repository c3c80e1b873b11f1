"""The figures of a comparison, as SVG."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, product
from textwrap import fill
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from guidekit.evaluation.cells import PLAIN, REAL, UNCONDITIONAL, Cell
from guidekit.evaluation.measure import estimate
from guidekit.support.terminal import printable

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")
_BASELINES = {UNCONDITIONAL: ("#888888", "X"), PLAIN: ("#000000", "*"), REAL: ("#8c564b", "P")}
_MOST_LABELS = 6
_RC: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "guidekit",
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    svg: str


class _Drawings:
    """Draws each figure of `_FIGURES`, with one colour and marker for each method."""

    def __init__(self, cells: list[Cell], about: dict[str, Any]) -> None:
        self.titles = {name: printable(shown["title"]) for name, shown in about.items()}
        self.losses, self.fluency, self.variety = (
            [name for name, shown in about.items() if shown["role"] == role]
            for role in ("loss", "fluency", "variety")
        )
        self.cells, self.generated = cells, [cell for cell in cells if cell.file]
        self.curves: dict[str, list[Cell]] = {}
        for cell in sorted(cells, key=lambda cell: cell.scale or 0):
            self.curves.setdefault(cell.method, []).append(cell)
        self.curves = {cell.method: self.curves[cell.method] for cell in cells}
        methods = [method for method in self.curves if method not in _BASELINES]
        looks = ((colour, marker) for marker, colour in cycle(product("os^D", _COLOURS)))
        self.looks = dict(zip(methods, looks, strict=False)) | _BASELINES

    def can_draw(self, name: str) -> bool:
        needs = {
            "control_fluency": self.losses and self.fluency and self.variety,
            "loss_by_scale": self.losses,
            "loss_boxes": self.losses,
            "drift": any(cell.drift for cell in self.cells),
        }
        return bool(needs.get(name, True))

    def _line(self, method: str) -> dict[str, Any]:
        colour, marker = self.looks[method]
        size = 9 if method in _BASELINES else 5
        return {"color": colour, "marker": marker, "markersize": size, "label": _wrapped(method)}

    def control_fluency(self, figure: Figure) -> None:
        figure.set_size_inches(10, 4.4)
        for axes, other in zip(
            figure.subplots(1, 2, sharey=True), (self.fluency[0], self.variety[0]), strict=True
        ):
            for method, cells in self.curves.items():
                x, x_error = _values(cells, other)
                if method == REAL:
                    axes.axvline(x[0], color=self.looks[REAL][0], linestyle=":", label=REAL)
                    continue
                y, y_error = _values(cells, self.losses[0])
                axes.errorbar(x, y, y_error, x_error, elinewidth=0.5, **self._line(method))
                for cell, place in zip(cells, zip(x, y, strict=True), strict=True):
                    if len(cells) > 1:
                        axes.annotate(
                            f"{cell.scale:g}",
                            place,
                            (4, 4),
                            textcoords="offset points",
                            color=self.looks[method][0],
                        )
            axes.set(xlabel=self.titles[other], yscale="log")
            _plain_ticks(axes.yaxis)
        figure.axes[0].set(ylabel=self.titles[self.losses[0]])
        _legend(figure)

    def loss_by_scale(self, figure: Figure) -> None:
        figure.set_size_inches(10, 3.8)
        for axes, loss in zip(
            figure.subplots(1, len(self.losses), squeeze=False)[0], self.losses, strict=True
        ):
            for method, cells in self.curves.items():
                if method == REAL:
                    continue
                values, errors = _values(cells, loss)
                if cells[0].scale is None:
                    axes.axhline(
                        values[0],
                        color=self.looks[method][0],
                        linestyle="--",
                        label=_wrapped(method),
                    )
                else:
                    axes.errorbar(
                        [c.scale for c in cells], values, errors, capsize=2, **self._line(method)
                    )
            axes.set(xlabel="Scale", ylabel=self.titles[loss], ylim=(0, None))
        _legend(figure)

    def loss_boxes(self, figure: Figure) -> None:
        figure.set_size_inches(10, 0.9 + 0.36 * len(self.generated))
        for axes, loss in zip(
            figure.subplots(1, len(self.losses), sharey=True, squeeze=False)[0],
            self.losses,
            strict=True,
        ):
            boxes = axes.boxplot(
                [cell.measures[loss].totals for cell in self.generated],
                orientation="horizontal",
                patch_artist=True,
                widths=0.6,
                flierprops={"markersize": 2},
                medianprops={"color": "black"},
            )
            for box, cell in zip(boxes["boxes"], self.generated, strict=True):
                box.set(facecolor=(self.looks[cell.method][0], 0.4))
            axes.set(xlabel=self.titles[loss])
        self._name_rows(figure.axes[0], 1)

    def histograms(self, figure: Figure) -> None:
        labels = self.generated[0].judged.labels[:_MOST_LABELS]
        figure.set_size_inches(10, 0.9 + 0.85 * len(self.generated))
        grid = figure.subplots(
            len(self.generated), len(labels), sharex=True, sharey="col", squeeze=False
        )
        bins = np.linspace(0, 1, 21)
        for row, cell in zip(grid, self.generated, strict=True):
            for place, axes in enumerate(row):
                if cell.judged.has_targets:
                    targets, _ = np.histogram(cell.judged.targets[:, place], bins)
                    axes.stairs(targets, bins, fill=True, color="#cccccc", label="targets")
                scores, _ = np.histogram(cell.judged.scores[:, place], bins)
                axes.stairs(scores, bins, color=_COLOURS[0], linewidth=1.3, label="outputs")
            row[0].set_ylabel(_wrapped(cell.name), rotation=0, ha="right", va="center")
        for top, bottom, label in zip(grid[0], grid[-1], labels, strict=True):
            top.set_title(printable(label))
            bottom.set_xlabel("Probability")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)

    def drift(self, figure: Figure) -> None:
        figure.set_size_inches(10, 3.8)
        left, right = figure.subplots(1, 2)
        for method, cells in self.curves.items():
            if drift := cells[-1].drift:
                progress = np.arange(1, len(drift["x0"]) + 1) / len(drift["x0"])
                line = self._line(method) | {
                    "markevery": 0.2,
                    "markersize": 4,
                    "label": _wrapped(cells[-1].name),
                }
                left.plot(progress, drift["x0"], **line)
                right.plot(progress, np.subtract(drift["state"], drift["real_state"]), **line)
        right.axhline(0, color=self.looks[REAL][0], linestyle=":")
        left.set(xlabel="Progress", ylabel="Distance of x0")
        right.set(xlabel="Progress", ylabel="Distance of the state, less real text's")
        _legend(figure)

    def cost(self, figure: Figure) -> None:
        figure.set_size_inches(10, 1.1 + 0.36 * len(self.generated))
        left, right = figure.subplots(1, 2, sharey=True)
        rows, ends = range(len(self.generated)), np.zeros(len(self.generated))
        kinds = dict.fromkeys(
            key for cell in self.generated for key in cell.cost if key != "seconds"
        )
        for kind, shade in zip(kinds, cycle(("#555555", "#aaaaaa", "#dddddd"))):
            passes = [cell.cost.get(kind, 0) for cell in self.generated]
            left.barh(
                rows, passes, left=ends, color=shade, label=printable(kind.removesuffix("_passes"))
            )
            ends = ends + passes
        colours = [self.looks[cell.method][0] for cell in self.generated]
        right.barh(rows, [cell.cost["seconds"] for cell in self.generated], color=colours)
        left.set(xlabel="Passes for one text")
        right.set(xlabel="Seconds for one text")
        self._name_rows(left, 0)
        _legend(figure)

    def _name_rows(self, axes: Any, first: int) -> None:
        names = [_wrapped(cell.name) for cell in self.generated]
        axes.set_yticks(range(first, first + len(names)), names)
        axes.invert_yaxis()


# name: its title, and its caption
_FIGURES = {
    "control_fluency": (
        "Control against fluency",
        "One curve for each method, marked with its scales. Lower is better control. Read the "
        "two sides together: a text that repeats itself seems fluent, and has little variety.",
    ),
    "loss_by_scale": (
        "Mean loss against scale",
        "Lower is better. Dashed lines are methods with no scale. A scale means another thing "
        "in each method.",
    ),
    "loss_boxes": (
        "Losses of single texts",
        "Boxes hold the middle half of the texts, with a line at the median.",
    ),
    "histograms": (
        "Judged labels",
        f"How many texts have each probability of a label, for up to {_MOST_LABELS} labels. Where "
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


def draw_figures(cells: list[Cell], about: dict[str, Any]) -> list[Picture]:
    """Each figure whose measures were taken. `about` gives their titles and roles."""
    drawings = _Drawings(cells, about)
    return [
        Picture(name, title, caption, _svg(getattr(drawings, name)))
        for name, (title, caption) in _FIGURES.items()
        if drawings.can_draw(name)
    ]


def _svg(draw: Callable[[Figure], None]) -> str:
    with mpl.rc_context(_RC):
        figure, text = Figure(), io.StringIO()
        draw(figure)
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return text.getvalue()


def _values(cells: list[Cell], name: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, and their (2, cells) distances to the ends of the intervals."""
    value, low, high = np.array([list(estimate(c.measures[name]).values()) for c in cells], float).T
    return value, np.stack([value - low, high - value]).clip(0)


def _wrapped(name: str) -> str:
    return fill(printable(name), 34, max_lines=3, placeholder="...", break_on_hyphens=False)


def _plain_ticks(axis: Any) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ScalarFormatter())
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Figure) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
