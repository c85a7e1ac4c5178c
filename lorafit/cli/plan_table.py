"""The plan, as `validate-config`, `--dry-run` and a starting run show it."""

import json
from collections.abc import Iterable, Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from lorafit.cli.console import console, printable, show_warning
from lorafit.config.defaults import Choice
from lorafit.plan.layout import AXES
from lorafit.plan.memory import LABELS, Phase, estimate, host_phase
from lorafit.plan.plan import Plan
from lorafit.plan.report import Forecast, forecast
from lorafit.plan.rollout import describe_sampler
from lorafit.plan.speed import Workload
from lorafit.plan.teacher import describe_teacher


def show_plan(
    plan: Plan, workload: Workload | None = None, steps: int | None = None, assumed: Iterable[str] = ()
) -> None:
    """`workload` and `steps` are given once the data has been read."""
    _show_lines(_settings(plan))
    if phases := estimate(plan):
        console.print(_memory_table(phases))
    if host := host_phase(plan):
        capacity = f", of {host.capacity:.1f}" if host.capacity else ""
        _show_lines([("host", f"{host.total:.1f} GiB of host memory on the fullest node{capacity}: {host.parts()}")])
    speed = forecast(plan, workload)
    if speed:
        _show_lines(_speed(plan, speed, workload))
    elif plan.capability and plan.sizes:
        _show_lines([("speed", "not estimated, as this card's rates are not known")])
    if steps:
        duration = f", about {_hours(steps * speed.step_seconds)} after loading and compiling" if speed else ""
        _show_lines([("run", f"{steps:,} step{'s' * (steps != 1)}{duration}")])
    _show_lines(("assumed", line) for line in assumed)
    for warning in plan.warnings:
        show_warning(warning)


def show_choices(choices: Iterable[Choice]) -> None:
    """Show the settings that were chosen from the rows."""
    _show_lines(dict.fromkeys(("chosen", f"{each.key}={_shown(each.value)}, {each.reason}") for each in choices))


def _shown(value: float | list[str | int]) -> str:
    if not isinstance(value, list):
        return f"{value:.10g}"
    return json.dumps(value[:8], ensure_ascii=False) + f" and {len(value) - 8} more" * (len(value) > 8)


def _show_lines(lines: Iterable[tuple[str, str]]) -> None:
    for name, line in lines:
        console.print(Text.assemble((f"{name:9}", "bold"), printable(line)))


def _settings(plan: Plan) -> Iterator[tuple[str, str]]:
    config, layout = plan.settings, plan.layout
    weights = f"{plan.dtype}, {config.model.quantize} base" if config.model.quantize else plan.dtype
    yield "model", f"{config.model.path} ({weights})"
    yield "backend", f"{config.backend}, {plan.loader} loader" + ", compiled" * plan.compile
    ranks = f"{layout.ranks} {'GPU' if plan.gpu else 'CPU rank'}{'s' * (layout.ranks > 1)}"
    if plan.gpu and plan.capability:
        ranks += f" ({plan.gpu.name}, sm_{plan.capability})"
    ranks += f" on {plan.nodes} nodes" * (plan.nodes > 1)
    sizes = [f"{axis} {getattr(layout, axis)}" for axis in ("data", *AXES) if getattr(layout, axis) > 1]
    yield "layout", ", ".join([ranks, *sizes, *["sequence parallel"] * layout.sequence])
    if config.samples:
        yield "sampler", describe_sampler(plan)
    if config.teacher:
        yield "teacher", describe_teacher(plan, config.teacher)
    yield from (("chosen", reason) for reason in plan.reasons)
    yield "memory", plan.choices()


def _speed(plan: Plan, speed: Forecast, workload: Workload | None) -> Iterator[tuple[str, str]]:
    config = plan.settings
    length = f"{workload.length:,.0f} tokens on average" if workload else f"{config.data.max_length:,} tokens"
    rate = f"about {float(f'{speed.tokens_per_second:.2g}'):,.0f} tokens/s in training"
    yield "speed", f"{rate}, estimated for sequences of {length}. This is a model, not a measurement."
    if speed.is_host_bound:
        yield "", "The host sets the pace: the GPU ends each micro-batch's work faster than it can be queued."
    if speed.sampling_seconds:
        sampling, training = f"{speed.sampling_seconds:,.1f} s", f"{speed.training_seconds:,.1f} s"
        yield "", f"A step samples for {sampling} and trains for {training}, if every completion runs to its limit."
    elif config.samples and not config.usage.samples_rarely:
        yield "", "Sampling on the servers at rollout.server_url is not counted."
    if faster := speed.faster_layout:
        yield "faster", f"With {faster.overrides}, the same GPUs would be about {faster.speedup:.1f} times as fast."


def _hours(seconds: float) -> str:
    hours = seconds / 3600
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{hours:.2f} hours ({seconds / 60:.0f} min)" if seconds >= 60 else f"{seconds:.2g} s (under 0.02 hours)"


def _memory_table(phases: list[Phase]) -> Table:
    table = Table("GiB on the fullest rank", box=box.SIMPLE)
    for phase in phases:
        table.add_column(phase.name, justify="right")
    for key, label in LABELS.items():
        if any(phase.rows.get(key) for phase in phases):
            table.add_row(label, *(f"{phase.rows[key]:.2f}" if key in phase.rows else "" for phase in phases))
    table.add_row("total", *(f"{phase.total:.2f}" for phase in phases), style="bold")
    if capacity := phases[0].capacity:
        left = (Text(f"{phase.left:.2f}", "green" if phase.fits() else "red") for phase in phases)
        table.add_row(f"left of {capacity:.4g}", *left)
    return table
