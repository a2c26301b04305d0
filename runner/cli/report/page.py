"""A page of line charts. It has no script and loads nothing, and every value in it is escaped.

A curve of any length becomes a few hundred points and a band of their range.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from runner.runtime import console

Array = NDArray[np.float64]

# A chart's size, and the edges of the area within it that the curves are drawn in.
_BOX = {"WIDTH": 560, "HEIGHT": 260, "LEFT": 58, "RIGHT": 546, "TOP": 12, "BOTTOM": 232}
_MAX_POINTS = 400  # of one curve
_MAX_DOTS = 60  # a dotted curve with more points is drawn as a line only
_MAX_MARKS = 150  # of one kind


@dataclass
class Series:
    """One curve of a chart."""

    colour: int
    x: Array
    y: Array
    dotted: bool = False
    spread: Array | None = None  # how far a band reaches to each side


@dataclass
class Mark:
    """A vertical line in a chart, such as a restart."""

    x: float
    kind: str
    label: str


class _Axis:
    """Maps the range of `values` to the positions from `start` to `end`, linearly or by their logarithms."""

    def __init__(self, values: Array, start: float, end: float, log: bool) -> None:
        self._log = log
        self._start = start
        self._end = end
        self._low = float(self._scale(values.min()))
        self._high = float(self._scale(values.max()))
        if self._high <= self._low:  # a constant gets some room around it
            padding = abs(self._low) / 10 or 1
            self._low -= padding
            self._high += padding

    def position(self, values: Any) -> Any:
        """Return where a value, or each of an array, is drawn."""
        fraction = (self._scale(values) - self._low) / (self._high - self._low)
        return np.round(self._start + fraction * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the position and the label of about five round values."""
        least_spacing = (self._high - self._low) / 5
        power_of_ten = 10 ** math.floor(math.log10(least_spacing))
        spacing = next(power_of_ten * factor for factor in (1, 2, 5, 10) if power_of_ten * factor >= least_spacing)
        if self._log:
            spacing = max(1, round(spacing))

        ticks = []
        for index in range(math.ceil(self._low / spacing), math.floor(self._high / spacing) + 1):
            value = index * spacing
            if self._log:
                value = 10.0**value
            ticks.append((self.position(value), _tick_label(value)))
        return ticks

    def _scale(self, values: Any) -> Any:
        return np.log10(values) if self._log else values


def _tick_label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


class Chart:
    """Curves and marks on common axes. Values that are not finite are left out.

    Args:
        title: The chart's heading.
        series: Its curves. Without any, the chart is not shown.
        marks: Its vertical lines.
        log_x: Whether the x axis is logarithmic.
        log_y: Whether the y axis is, provided that all values are positive and span two decades.
    """

    def __init__(
        self, title: str, series: Sequence[Series], marks: Sequence[Mark], log_x: bool = False, log_y: bool = False
    ) -> None:
        self.title = title
        self.marks = marks
        self.series: list[Series] = []
        for curve in series:
            finite = np.isfinite(curve.y)
            if finite.any():
                spread = None if curve.spread is None else curve.spread[finite]
                self.series.append(Series(curve.colour, curve.x[finite], curve.y[finite], curve.dotted, spread))
        if not self.series:
            return

        all_x = np.concatenate([*(curve.x for curve in self.series), [mark.x for mark in marks]])
        all_y = np.concatenate([edge for curve in self.series for edge in _edges(curve)])
        spans_two_decades = 0 < 100 * all_y.min() < all_y.max()
        self.x = _Axis(all_x, _BOX["LEFT"], _BOX["RIGHT"], log_x)
        self.y = _Axis(all_y, _BOX["BOTTOM"], _BOX["TOP"], log_y and spans_two_decades)

    def curves(self) -> list[dict[str, Any]]:
        """Return what the template draws for each series."""
        return [self._draw(series) for series in self.series]

    def shown_marks(self) -> Iterator[tuple[float, Mark]]:
        """Yield the marks with their positions. A kind that has too many is thinned out evenly."""
        for kind in dict.fromkeys(mark.kind for mark in self.marks):
            marks = [mark for mark in self.marks if mark.kind == kind]
            stride = math.ceil(len(marks) / _MAX_MARKS)
            for mark in marks[::stride]:
                yield self.x.position(mark.x), mark

    def _draw(self, series: Series) -> dict[str, Any]:
        """Cut a series into buckets, and return a line through their means and a band of their ranges."""
        starts = np.unique(np.linspace(0, len(series.x), _MAX_POINTS, endpoint=False).astype(int))
        counts = np.diff(starts, append=len(series.x))
        x = self.x.position(np.add.reduceat(series.x, starts) / counts)
        mean = self.y.position(np.add.reduceat(series.y, starts) / counts)

        band = ""
        if counts.max() > 1 or series.spread is not None:
            lower, upper = _edges(series)
            low = self.y.position(np.minimum.reduceat(lower, starts))
            high = self.y.position(np.maximum.reduceat(upper, starts))
            band = f"{_svg_points(x, low)} {_svg_points(x[::-1], high[::-1])}"

        dots = []
        if len(x) == 1 or (series.dotted and len(x) <= _MAX_DOTS):
            dots = list(zip(x, mean, strict=True))

        line = _svg_points(x, mean)
        return {"colour": series.colour, "dotted": series.dotted, "line": line, "band": band, "dots": dots}


def _edges(series: Series) -> tuple[Array, Array]:
    spread = 0 if series.spread is None else series.spread
    return series.y - spread, series.y + spread


def _svg_points(xs: Array, ys: Array) -> str:
    return " ".join(f"{x},{y}" for x, y in zip(xs, ys, strict=True))


def render(title: str, charts: list[Chart], **sections: Any) -> str:
    """Return the page as HTML. `sections` are the template's other variables."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["duration"] = console.duration
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text())
    return template.render(title=title, charts=[chart for chart in charts if chart.series], box=_BOX, **sections)
