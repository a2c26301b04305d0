"""A page of line charts. It has no script and loads nothing, and every value in it is escaped.

A curve of any length becomes a few hundred points and a band of their range.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from runner.runtime import console

Array = NDArray[np.float64]
WIDTH, HEIGHT = 560, 260
LEFT, RIGHT, TOP, BOTTOM = 58, 546, 12, 232
_BOX = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "TOP": TOP, "BOTTOM": BOTTOM}
_POINTS = 400
_MOST_MARKS = 150  # of one kind


@dataclass
class Series:
    """One curve of a chart."""

    colour: int
    x: Array
    y: Array
    dotted: bool = False


@dataclass
class Mark:
    """A vertical line in a chart, such as a restart."""

    x: float
    kind: str
    label: str


class _Axis:
    def __init__(self, values: Array, start: float, end: float, log: bool) -> None:
        self._log, self._start, self._end = log, start, end
        low, high = (float(self._scaled(each)) for each in (values.min(), values.max()))
        pad = 0 if high > low else abs(low) / 10 or 1
        self._low, self._high = low - pad, high + pad

    def _scaled(self, values: Any) -> Any:
        return np.log10(values) if self._log else values

    def place(self, values: Any) -> Any:
        part = (self._scaled(values) - self._low) / (self._high - self._low)
        return np.round(self._start + part * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        rough = (self._high - self._low) / 5
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        step = max(1, round(step)) if self._log else step
        marks = [index * step for index in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]
        values = [10.0**mark for mark in marks] if self._log else marks
        return [(self.place(value), _label(value)) for value in values]


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


@dataclass
class Chart:
    """Curves and marks on common axes."""

    title: str
    series: list[Series]
    marks: list[Mark] = field(default_factory=list)
    log_x: bool = False
    log_y: bool = False  # where all values are positive and span two decades

    def __post_init__(self) -> None:
        finite = [(each, np.isfinite(each.y)) for each in self.series]
        self.series = [
            Series(each.colour, each.x[keep], each.y[keep], each.dotted) for each, keep in finite if keep.any()
        ]
        if self.series:
            ys = np.concatenate([each.y for each in self.series])
            xs = np.concatenate([*(each.x for each in self.series), [mark.x for mark in self.marks]])
            self.x = _Axis(xs, LEFT, RIGHT, self.log_x)
            self.y = _Axis(ys, BOTTOM, TOP, self.log_y and 0 < 100 * ys.min() < ys.max())

    def curves(self) -> Iterator[dict[str, Any]]:
        for series in self.series:
            starts = np.unique(np.linspace(0, len(series.x), _POINTS, endpoint=False).astype(int))
            counts = np.diff(starts, append=len(series.x))
            x = self.x.place(np.add.reduceat(series.x, starts) / counts)
            mean = self.y.place(np.add.reduceat(series.y, starts) / counts)
            low, high = (self.y.place(each.reduceat(series.y, starts)) for each in (np.minimum, np.maximum))
            yield {
                "colour": series.colour,
                "dotted": series.dotted,
                "line": _points(x, mean),
                "band": f"{_points(x, low)} {_points(x[::-1], high[::-1])}" if counts.max() > 1 else "",
                "dots": list(zip(x, mean, strict=True)) if len(x) == 1 or (series.dotted and len(x) <= 60) else [],
            }

    def shown_marks(self) -> Iterator[tuple[float, Mark]]:
        for kind in dict.fromkeys(mark.kind for mark in self.marks):
            own = [mark for mark in self.marks if mark.kind == kind]
            for mark in own[:: math.ceil(len(own) / _MOST_MARKS)]:
                yield self.x.place(mark.x), mark


def _points(x: Array, y: Array) -> str:
    return " ".join(f"{a},{b}" for a, b in zip(x, y, strict=True))


def render(title: str, charts: list[Chart], **sections: Any) -> str:
    """The page as HTML. `sections` are the template's other parts."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["duration"] = console.duration
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text())
    return template.render(title=title, charts=[each for each in charts if each.series], box=_BOX, **sections)
