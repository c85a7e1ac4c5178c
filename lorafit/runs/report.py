"""One HTML page about some runs. It has no script and loads nothing, and Jinja escapes what users and models wrote."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from lorafit.config.changes import shareable
from lorafit.errors import InputError
from lorafit.runs.folder import RunFolder
from lorafit.runs.score import LOSS, METRIC_OF_TASK, METRICS, REWARD, Best, Metric, Result, best_of

type Curve = list[tuple[float, float]]  # step and value

SHOWN_ROLLOUTS = 5
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[\w+/=]+")

WIDTH, HEIGHT = 400, 220
LEFT, RIGHT, TOP, BOTTOM = 54, 386, 10, 196  # the edges of the plot
MAX_POINTS = 300

RESULTS = [name for score in METRICS for name in (score.in_training, score.name)]
OF_THE_TASK = ("loss", "accuracy", "margin", "grad_norm")
COSTS = ("tokens_per_s", "peak_memory_gib")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a6bbe", "#888888")


@dataclass(frozen=True)
class RunRecord:
    """What a run folder says about its run, which may still be going."""

    name: str
    task: str | None
    curves: dict[str, Curve]
    config: dict[str, str]  # dotted keys, and values as JSON
    best: list[dict[str, Any]]
    worst: list[dict[str, Any]]
    best_step: Best | None
    result: Result | None  # None until it has finished

    @property
    def steps(self) -> float:
        return max((curve[-1][0] for curve in self.curves.values()), default=0)

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        totals = {
            name.removesuffix("_s"): sum(value for _, value in curve)
            for name, curve in self.curves.items()
            if name.endswith("_s") and not name.endswith("_per_s")
        }
        step = totals.pop("step", 0.0)  # it includes every phase but evaluation
        named = sum(seconds for phase, seconds in totals.items() if phase != "eval")
        rest = {"other" if "train" in totals else "train": step - named}
        return {phase: seconds for phase, seconds in (rest | totals).items() if seconds > 0}


def read_run(path: Path, name: str) -> RunRecord:
    folder = RunFolder(path)
    if not folder.metrics.is_file():
        raise InputError(f"{path} has no {folder.metrics.name}; name the output folder of a run that has taken a step")
    curves: dict[str, Curve] = defaultdict(list)
    for line in (lines := list(_lines(folder.metrics))):
        for metric, value in line.items():
            if metric != "step" and _is_number(value):
                curves[metric].append((line["step"], value))
    settings = shareable(folder.settings())
    config = {key: json.dumps(value, ensure_ascii=False) for key, value in settings.items()}
    task = settings.get("task")
    own = METRIC_OF_TASK.get(str(task), REWARD if "reward" in curves else LOSS)
    is_graded = settings.get("eval.reward") or (task != "distill" and REWARD.name in curves)
    result = Result.read(folder, lines[-1]["step"]) if lines else None
    if result and result.metric and result.start is not None:
        for metric, value in (result.start_metrics | {result.metric: result.start}).items():
            if metric in curves:
                curves[metric].insert(0, (0, value))
    best = best_of(lines, REWARD if is_graded else own, folder)
    return RunRecord(name, task, dict(curves), config, *_extremes(folder.rollouts, own), best, result)


def _extremes(folder: Path, score: Metric) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Find the best and the worst rollouts. Among equal scores, later steps say more about the adapter."""
    best: list[dict[str, Any]] = []
    worst: list[dict[str, Any]] = []
    name, sign = score.in_training, score.sign
    for file in sorted(folder.glob("*.jsonl")):
        scored = [row for row in _lines(file) if _is_number(row.get(name))]
        best = sorted(best + scored, key=lambda row: (sign * row[name], -row["step"]))[:SHOWN_ROLLOUTS]
        worst = sorted(worst + scored, key=lambda row: (-sign * row[name], -row["step"]))[:SHOWN_ROLLOUTS]
    return best, worst


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else None
            except ValueError as error:
                if not line.endswith(b"\n"):  # the run is writing it now
                    return
                raise InputError(f"{path}, line {number}: is not JSON: {error}") from None
            if isinstance(row, dict) and _is_number(row.get("step")):
                yield row
            elif line.strip():
                raise InputError(f"{path}, line {number}: has no step")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(frozen=True)
class Chart:
    """The geometry of a line chart, which the page draws as SVG."""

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


def _charts(metric: str, runs: Sequence[RunRecord]) -> Iterator[Chart]:
    """Each task's loss means something else, so tasks never share its axis."""
    by_task: dict[str | None, dict[int, Curve]] = defaultdict(dict)
    for index, run in enumerate(runs):
        if metric in run.curves:
            by_task[run.task if metric.removeprefix("eval_") in OF_THE_TASK else None][index] = run.curves[metric]
    for task, curves in by_task.items():
        yield make_chart(f"{metric} ({task})" if task and len(by_task) > 1 else metric, curves)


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


def report_page(paths: Sequence[Path]) -> str:
    runs = [read_run(path, name) for path, name in _names(paths).items()]
    metrics = list(dict.fromkeys(metric for run in runs for metric in run.curves))
    charts = [chart for metric in dict.fromkeys([*RESULTS, *metrics]) for chart in _charts(metric, runs)]
    keys = list(dict.fromkeys(key for run in runs for key in run.config))
    return page_template("report.html.jinja").render(
        runs=runs,
        headline=[metric for metric in (*RESULTS, *COSTS) if metric in metrics],
        charts=charts,
        frame={"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM},
        colours=COLOURS,
        phases=list(dict.fromkeys(phase for run in runs for phase in run.seconds_by_phase)),
        keys=keys,
        differing_keys=[key for key in keys if len({run.config.get(key) for run in runs}) > 1],
    )


def page_template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("lorafit.runs", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "duration": _duration, "spoken": _spoken, "thumbnails": _thumbnails}
    return environment.get_template(name)


def _names(paths: Sequence[Path]) -> dict[Path, str]:
    """Name each run by its path, less the part that all the paths share."""
    whole = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return {path: str(path.relative_to(shared)) for path in whole}


def _spoken(message: dict[str, Any]) -> str:
    """Return a message's text, with its reasoning and its tool calls."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    return "\n".join(filter(None, [message.get("reasoning_content"), _words(message["content"]), *calls]))


def _words(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "[image]") for part in content)


def _thumbnails(line: dict[str, Any]) -> list[str]:
    """A run folder may be a stranger's, so only a picture that is itself in the line is shown."""
    images = line.get("images")
    return [url for url in images if THUMBNAIL.fullmatch(str(url))] if isinstance(images, list) else []


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
