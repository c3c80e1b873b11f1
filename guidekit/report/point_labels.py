"""Put a label beside each point of a plot, where it covers no other label and no point."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox

# Lengths are in points.
_MARKER = 7
_GAPS = (4, 10, 17, 25)  # from a point to its label; past the first, a line joins them
_ANGLES = np.radians([45, 135, 315, 225, 90, 270, 0, 180, 22, 158, 338, 202, 68, 112, 292, 248])


class Point(NamedTuple):
    """One with no label is only kept clear."""

    x: float
    y: float
    label: str
    colour: str


def label_points(axes: Axes, curves: Sequence[Sequence[Point]]) -> None:
    """The figure's layout must be final. A label that finds no room is left out."""
    pixels = axes.figure.dpi / 72
    marker = np.full(2, _MARKER * pixels)
    drawn = [[point for point in own if np.isfinite([point.x, point.y]).all()] for own in curves]
    points = [point for own in drawn for point in own]
    axes.autoscale_view()

    def place_of(point: Point) -> np.ndarray:
        return axes.transData.transform((point.x, point.y))

    lines = [Path([place_of(point) for point in own]) for own in drawn if len(own) > 1]
    taken = [_around(place_of(point), marker) for point in points]
    for point in filter(lambda point: point.label, points):
        text = axes.text(point.x, point.y, point.label, color=point.colour, fontsize="small")
        size = np.add(text.get_window_extent().size, pixels)
        free = [
            (gap, box)
            for gap, box in _candidates(place_of(point), size, pixels)
            if _is_inside(box, axes.bbox) and not box.count_overlaps(taken)
        ]
        if not free:
            text.remove()
            continue
        gap, box = min(free, key=lambda found: (found[0], _crossings(found[1], lines)))
        taken.append(box)
        x, y = axes.transData.inverted().transform(box.get_points().mean(0))
        text.set(position=(x, y), horizontalalignment="center", verticalalignment="center")
        if gap > _GAPS[0]:
            leader = {"arrowstyle": "-", "linewidth": 0.4, "shrinkA": 4, "color": point.colour}
            axes.annotate("", (point.x, point.y), (x, y), arrowprops=leader)


def _candidates(place: np.ndarray, size: np.ndarray, pixels: float) -> Iterator[tuple[int, Bbox]]:
    for gap in _GAPS:
        for angle in _ANGLES:
            direction = np.array([np.cos(angle), np.sin(angle)])
            to_a_square = direction / np.abs(direction).max()
            yield gap, _around(place + to_a_square * (gap * pixels + size / 2), size)


def _around(centre: np.ndarray, size: np.ndarray) -> Bbox:
    return Bbox([centre - size / 2, centre + size / 2])


def _is_inside(box: Bbox, frame: Bbox) -> bool:
    return frame.contains(*box.min) and frame.contains(*box.max)


def _crossings(box: Bbox, lines: list[Path]) -> int:
    return sum(line.intersects_bbox(box, filled=False) for line in lines)
