"""The page. It has no script and loads nothing, and Jinja escapes all that users and models wrote."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from lorafit.runs.report import chart
from lorafit.runs.report.read import RunRecord, read_run
from lorafit.runs.score import METRICS

RESULTS = [name for score in METRICS for name in (score.in_training, score.name)]
COSTS = ("tokens_per_s", "peak_memory_gib")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a6bbe", "#888888")


def report_page(paths: Sequence[Path]) -> str:
    runs = [read_run(path, name) for path, name in _names(paths).items()]
    metrics = list(dict.fromkeys(metric for run in runs for metric in run.curves))
    charts = [
        chart.make_chart(metric, {index: run.curves[metric] for index, run in enumerate(runs) if metric in run.curves})
        for metric in dict.fromkeys([*RESULTS, *metrics])
        if metric in metrics
    ]
    keys = list(dict.fromkeys(key for run in runs for key in run.config))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lorafit.runs.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": _duration, "spoken": _spoken}
    return environment.get_template("page.html").render(
        runs=runs,
        headline=[metric for metric in (*RESULTS, *COSTS) if metric in metrics],
        charts=charts,
        frame=chart,
        colours=COLOURS,
        phases=list(dict.fromkeys(phase for run in runs for phase in run.seconds_by_phase)),
        keys=keys,
        differing_keys=[key for key in keys if _differs(key, runs)],
    )


def _names(paths: Sequence[Path]) -> dict[Path, str]:
    """Name each run by its path, less the part that all the paths share."""
    whole = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return {path: str(path.relative_to(shared)) for path in whole}


def _differs(key: str, runs: list[RunRecord]) -> bool:
    return len({run.config.get(key) for run in runs}) > 1


def _spoken(message: dict[str, Any]) -> str:
    """Return a message's text, with its reasoning and its tool calls."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
