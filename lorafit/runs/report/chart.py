"""The geometry of a line chart, for the page to draw as SVG."""

import math
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

from lorafit.runs.report.read import Curve

WIDTH, HEIGHT = 400, 220
LEFT, RIGHT, TOP, BOTTOM = 54, 386, 10, 196  # the edges of the plot
MAX_POINTS = 300


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: dict[int, Curve]  # by run, in the picture's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    stride: int  # how many values a point averages, at most


def make_chart(metric: str, curves: dict[int, Curve]) -> Chart:
    stride = math.ceil(max(map(len, curves.values())) / MAX_POINTS)  # shared, or some runs would look smoother
    thinned = {run: _averaged(curve, stride) for run, curve in curves.items()}
    steps, values = zip(*(point for curve in thinned.values() for point in curve), strict=True)
    x, y = _Axis.over(0, max(*steps, 4), LEFT, RIGHT), _Axis.over(min(values), max(values), BOTTOM, TOP)
    lines = {run: [(x.place(step), y.place(value)) for step, value in curve] for run, curve in thinned.items()}
    return Chart(metric, lines, x.labelled(), y.labelled(), stride)


def _averaged(curve: Curve, stride: int) -> Curve:
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in batched(curve, stride)]


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, low: float, high: float, start: float, end: float) -> "_Axis":
        """Put ticks at round numbers that enclose the range."""
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            margin = abs(high) / 10 if abs(high) > 1e-30 else 1
            low, high = low - margin, high + margin
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= high - low)
        return cls([index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def labelled(self) -> list[tuple[float, str]]:
        return [(self.place(tick), f"{tick:,.6g}") for tick in self.ticks]
