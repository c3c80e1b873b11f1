"""Draw the cells of a comparison on a figure, with one colour and marker for each method."""

from collections.abc import Sequence
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from guidekit.evaluation.cells import NO_GUIDANCE, PLAIN, REAL, UNCONDITIONAL, Cell, row_name
from guidekit.evaluation.measure import estimate
from guidekit.report.decimals import decimals_for, number
from guidekit.report.point_labels import Point, label_points
from guidekit.support.terminal import printable

MOST_LABELS = 6
_WIDTH = 6.75  # inches: that of a paper's page, so that the lettering keeps its size there
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")
_MARKERS = "os^Dv"  # they tell the methods apart in black and white too
_BASELINES = {
    UNCONDITIONAL: ("#888888", "X"),
    PLAIN: ("#000000", "*"),
    NO_GUIDANCE: ("#000000", "*"),
    REAL: ("#8c564b", "P"),
}
_LEGEND_COLUMNS = 3
_NAME_WIDTH, _LONGEST_NAME = 26, 72  # in characters
_WIDE_RANGE = 30  # scales that differ by this factor get a logarithmic axis


class Plots:
    """`titles` has the title of each measure."""

    def __init__(self, cells: list[Cell], titles: dict[str, str]) -> None:
        self.titles = {name: printable(title) for name, title in titles.items()}
        self.generated = [cell for cell in cells if cell.file]
        self.curves: dict[str, list[Cell]] = {_curve(cell): [] for cell in cells}
        for cell in sorted(cells, key=lambda cell: (cell.scale or 0, cell.cost.get("flops", 0))):
            self.curves[_curve(cell)].append(cell)
        methods = [method for method in self.curves if method not in _BASELINES]
        looks = zip(cycle(_COLOURS), cycle(_MARKERS), strict=False)
        self.looks = dict(zip(methods, looks, strict=False)) | _BASELINES

    def trade_off(self, figure: Figure, loss: str, others: Sequence[str]) -> None:
        """The loss against each of the other measures."""
        figure.set_size_inches(_WIDTH, 3.1)
        panels = figure.subplots(1, len(others), sharey=True, squeeze=False)[0]
        curves = [
            self._trade_off_panel(axes, other, loss)
            for axes, other in zip(panels, others, strict=True)
        ]
        panels[0].set(ylabel=self.titles[loss])
        if all(cell.measures[loss].value > 0 for cell in self._having(loss)):
            panels[0].set(yscale="log")
            _plain_ticks(panels[0].yaxis)
        _legend(figure)
        fix_layout(figure)
        for axes, own in zip(panels, curves, strict=True):
            label_points(axes, own)

    def _trade_off_panel(self, axes: Axes, other: str, loss: str) -> list[list[Point]]:
        curves = []
        for method, cells in self.curves.items():
            colour = self.looks[method][0]
            if other not in cells[0].measures:
                continue
            x, x_error = _values(cells, other)
            if loss not in cells[0].measures:  # real texts have no targets
                axes.axvline(x[0], color=colour, linestyle=":", label=_wrapped(method))
                continue
            y, y_error = _values(cells, loss)
            axes.errorbar(x, y, y_error, x_error, fmt="none", color=colour, lw=0.5, alpha=0.35)
            axes.plot(x, y, **self._line(method))
            labels = [_point_label(cell, cells) for cell in cells]
            curves.append([Point(*own, colour) for own in zip(x, y, labels, strict=True)])
        axes.set(xlabel=self.titles[other])
        if any(cell.measures[other].exponential for cell in self._having(other)):
            axes.set(xscale="log")
            _plain_ticks(axes.xaxis)
        return curves

    def against_compute(self, figure: Figure, controls: Sequence[str]) -> None:
        figure.set_size_inches(_WIDTH, 3.1)
        panels = figure.subplots(1, len(controls), squeeze=False)[0]
        for axes, control in zip(panels, controls, strict=True):
            for method, all_cells in self.curves.items():
                cells = [c for c in all_cells if c.cost.get("flops") and control in c.measures]
                if cells := sorted(cells, key=lambda cell: cell.cost["flops"]):
                    x = np.array([cell.cost["flops"] / 1e9 for cell in cells])
                    (y, errors), colour = _values(cells, control), self.looks[method][0]
                    axes.errorbar(x, y, errors, fmt="none", color=colour, lw=0.6, alpha=0.5)
                    axes.plot(x, y, **self._line(method))
            axes.set(xlabel="GFLOPs for one text", ylabel=self.titles[control], xscale="log")
            _plain_ticks(axes.xaxis)
        _legend(figure)

    def loss_by_scale(self, figure: Figure, losses: Sequence[str]) -> None:
        figure.set_size_inches(_WIDTH, 2.7)
        scales = [cell.scale for cell in self.generated if cell.scale is not None]
        panels = figure.subplots(1, len(losses), squeeze=False)[0]
        for axes, loss in zip(panels, losses, strict=True):
            for method, cells in self.curves.items():
                if method != UNCONDITIONAL and loss in cells[0].measures:
                    self._by_scale(axes, method, loss)
            self._unconditional_level(axes, loss)
            axes.set(xlabel="Scale", ylabel=self.titles[loss])
            if 0 < _WIDE_RANGE * min(scales) <= max(scales):
                axes.set(xscale="log")
                _plain_ticks(axes.xaxis)
        _legend(figure)

    def _by_scale(self, axes: Axes, method: str, loss: str) -> None:
        cells, colour = self.curves[method], self.looks[method][0]
        values, errors = _values(cells, loss)
        if cells[0].scale is None:
            axes.axhline(values[0], color=colour, linestyle="--", label=_wrapped(method))
            return
        scales = np.array([cell.scale for cell in cells])
        axes.errorbar(scales, values, errors, fmt="none", color=colour, lw=0.6, capsize=2)
        axes.plot(scales, values, **self._line(method))

    def _unconditional_level(self, axes: Axes, loss: str) -> None:
        """Far above the methods, its line would squash them. Its value is written there instead."""
        cells = self.curves.get(UNCONDITIONAL)
        if not cells or loss not in cells[0].measures:
            return
        value, (_, top) = cells[0].measures[loss].value, axes.get_ylim()
        if value <= top:
            self._by_scale(axes, UNCONDITIONAL, loss)
            return
        decimals = decimals_for(cell.measures[loss].value for cell in self._having(loss))
        note = f"↑ {UNCONDITIONAL}: {number(value, decimals)}"
        axes.set_title(note, loc="right", fontsize="medium", color="#666666")

    def loss_boxes(self, figure: Figure, losses: Sequence[str]) -> None:
        figure.set_size_inches(_WIDTH, 0.6 + self._row_height() * len(self.generated))
        panels = figure.subplots(1, len(losses), sharey=True, squeeze=False)[0]
        for axes, loss in zip(panels, losses, strict=True):
            boxes = axes.boxplot(
                [_by_text(cell, loss) for cell in self.generated],
                orientation="horizontal",
                patch_artist=True,
                widths=0.6,
                flierprops={"markersize": 2},
                medianprops={"color": "black"},
            )
            for box, cell in zip(boxes["boxes"], self.generated, strict=True):
                box.set(facecolor=(self.looks[_curve(cell)][0], 0.4))
            axes.set(xlabel=self.titles[loss])
        self._name_rows(panels[0], 1)

    def histograms(self, figure: Figure) -> None:
        labels = self.generated[0].judged.labels[:MOST_LABELS]
        figure.set_size_inches(_WIDTH, 0.8 + 0.5 * len(self.generated))
        grid = figure.subplots(
            len(self.generated), len(labels), sharex=True, sharey=True, squeeze=False
        )
        bins = np.linspace(0, 1, 21)
        for row, cell in zip(grid, self.generated, strict=True):
            for place, axes in enumerate(row):
                if cell.judged.has_targets:
                    targets, _ = np.histogram(cell.judged.targets[:, place], bins)
                    axes.stairs(targets, bins, fill=True, color="#cccccc", label="targets")
                scores, _ = np.histogram(cell.judged.scores[:, place], bins)
                axes.stairs(scores, bins, color=_COLOURS[0], linewidth=1, label="outputs")
            row[0].set_ylabel(_wrapped(cell.name), rotation=0, ha="right", va="center")
        for top, bottom, label in zip(grid[0], grid[-1], labels, strict=True):
            top.set_title(fill(printable(label), 14, max_lines=2, placeholder="..."))
            bottom.set_xlabel("Probability")
        _legend(figure)

    def drift(self, figure: Figure) -> None:
        figure.set_size_inches(_WIDTH, 2.7)
        left, right = figure.subplots(1, 2)
        for method, cells in self.curves.items():
            if drift := cells[-1].drift:
                progress = np.arange(1, len(drift["x0"]) + 1) / len(drift["x0"])
                line = self._line(method) | {"markevery": 0.2, "label": _wrapped(cells[-1].name)}
                left.plot(progress, drift["x0"], **line)
                right.plot(progress, np.subtract(drift["state"], drift["real_state"]), **line)
        right.axhline(0, color=self.looks[REAL][0], linestyle=":")
        left.set(xlabel="Progress", ylabel="Distance of x0")
        right.set(xlabel="Progress", ylabel="Distance of the state,\nless real text's")
        _legend(figure)

    def cost(self, figure: Figure) -> None:
        figure.set_size_inches(_WIDTH, 0.6 + self._row_height() * len(self.generated))
        left, right = figure.subplots(1, 2, sharey=True)
        rows, ends = range(len(self.generated)), np.zeros(len(self.generated))
        kinds = dict.fromkeys(
            key for cell in self.generated for key in cell.cost if key.endswith("_passes")
        )
        for kind, shade in zip(kinds, cycle(("#555555", "#aaaaaa", "#dddddd"))):
            passes = [cell.cost.get(kind, 0) for cell in self.generated]
            network = printable(kind.removesuffix("_passes"))
            left.barh(rows, passes, left=ends, color=shade, label=network)
            ends = ends + passes
        colours = [self.looks[_curve(cell)][0] for cell in self.generated]
        right.barh(rows, [cell.cost.get("seconds", 0) for cell in self.generated], color=colours)
        left.set(xlabel="Passes for one text")
        right.set(xlabel="Seconds for one text")
        self._name_rows(left, 0)
        _legend(figure)

    def _having(self, measure: str) -> list[Cell]:
        return [cell for cell in self.generated if measure in cell.measures]

    def _line(self, method: str) -> dict[str, Any]:
        colour, marker = self.looks[method]
        size = 7 if method in _BASELINES else 4
        return {"color": colour, "marker": marker, "markersize": size, "label": _wrapped(method)}

    def _row_height(self) -> float:
        lines = max(_wrapped(cell.name).count("\n") + 1 for cell in self.generated)
        return 0.09 + 0.13 * lines

    def _name_rows(self, axes: Axes, first: int) -> None:
        names = [_wrapped(cell.name) for cell in self.generated]
        axes.set_yticks(range(first, first + len(names)), names)
        axes.invert_yaxis()


def _curve(cell: Cell) -> str:
    """A curve joins a method's scales and budgets at one setting, or at its chosen ones."""
    apart = {} if cell.is_tuned else cell.setting
    setting = {name: value for name, value in apart.items() if name not in ("k", "budget")}
    return row_name(cell.method, None, setting)


def _point_label(cell: Cell, curve: list[Cell]) -> str:
    has_scales = len({own.scale for own in curve}) > 1
    parts = [f"{cell.scale:g}"] if has_scales else []
    if "k" in cell.setting:
        parts.append(f"k={cell.setting['k']}")
    return ", ".join(parts)


def fix_layout(figure: Figure) -> None:
    """Lay the figure out now, and not again for each format that it is saved in."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)


def _values(cells: list[Cell], name: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, and their (2, cells) distances to the ends of the intervals."""
    found = [estimate(cell.measures[name]) for cell in cells]
    value, low, high = (
        np.array([own[part] for own in found], float) for part in ("value", "low", "high")
    )
    return value, np.stack([value - low, high - value]).clip(0)


def _by_text(cell: Cell, name: str) -> np.ndarray:
    """The row's own measure is summed over an input's texts."""
    if name not in cell.measures:
        return np.array([])
    by_seed = [own.measures for own in cell.by_seed.values()] or [cell.unpooled]
    return np.concatenate([measures[name].totals for measures in by_seed])


def _wrapped(name: str) -> str:
    """A long name loses its middle, since names mostly differ in their last flag or their scale."""
    name, half = printable(name), _LONGEST_NAME // 2
    if len(name) > _LONGEST_NAME:
        name = f"{name[:half]}…{name[-half:]}"
    return fill(name, _NAME_WIDTH, break_on_hyphens=False)


def _plain_ticks(axis: Axis) -> None:
    """Plain numbers on a logarithmic axis, and a handful of them whatever its range."""
    low, high = axis.get_view_interval()
    if high < 8 * low:
        axis.set_major_locator(MaxNLocator(5))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(NullLocator())


def _legend(figure: Figure) -> None:
    """Below the plots, in room that is added for it."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        found, labels = axes.get_legend_handles_labels()
        handles |= dict(zip(labels, found, strict=True))
    legend = figure.legend(
        handles.values(), handles.keys(), loc="outside lower center", ncols=_LEGEND_COLUMNS
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
