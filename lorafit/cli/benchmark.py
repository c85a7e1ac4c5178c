"""`lorafit benchmark`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from lorafit.benchmark.work import CONTENDERS, PEERS, SYNTHETIC, UNRELATED, UNSHARED
from lorafit.cli.console import console
from lorafit.errors import InputError, RunError
from lorafit.plan.plan import Plan

if TYPE_CHECKING:
    from lorafit.benchmark.measure import Timing


def benchmark(
    model: Annotated[str, typer.Argument(help="A hub id, or a folder with a config.json. The weights are random.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys.")] = None,
    tokens: Annotated[int, typer.Option(min=16, help="In a step.")] = 4096,
    layers: Annotated[int | None, typer.Option(min=1, help="Cut the model down to this many.")] = None,
    data: Annotated[str | None, typer.Option(help="Real rows to time, train.batch_size of them a step.")] = None,
    work: Annotated[str | None, typer.Option(help=f"Some of {', '.join(SYNTHETIC)}, with commas between.")] = None,
    only: Annotated[str | None, typer.Option(help=f"Some of {', '.join(CONTENDERS)}, with commas between.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed passes over the batches.")] = 3,
    batches: Annotated[int, typer.Option(min=1, help="Steps in a pass.")] = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Show where lorafit's step spends its time.")] = False,
) -> None:
    """Time a training step beside other trainers', on this machine."""
    names = _chosen("--only", only, list(CONTENDERS))
    kinds = _chosen("--work", work, list(SYNTHETIC)) if work else [] if data else list(UNRELATED)
    if not (only or data or set(kinds) - set(UNRELATED)):
        names.remove(UNSHARED)  # it would do just what lorafit does
    from lorafit.benchmark.measure import Timing, compare  # imports torch

    plan, results = compare(model, overrides or [], names, kinds, data, tokens, layers, rounds, batches, profile)
    assert plan.shape is not None
    console.print(f"\n{model}, {plan.shape.layers} layers, {plan.dtype}, on {_machine(plan)}")
    console.print(_table([result for result in results if isinstance(result, Timing)]))
    if failures := [result for result in results if isinstance(result, str)]:
        raise RunError("\n".join(failures))


def _chosen(flag: str, stated: str | None, known: list[str]) -> list[str]:
    names = [name.strip() for name in stated.split(",")] if stated else known
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{flag}: there is no {unknown[0]!r}. Choose from {', '.join(known)}.")
    return names


def _machine(plan: Plan) -> str:
    import torch

    return f"{plan.gpu.name if plan.gpu else f'{torch.get_num_threads()} CPU threads'}, torch {torch.__version__}"


def _table(timings: list["Timing"]) -> Table:
    rows = []
    for timing in sorted(timings, key=lambda timing: timing.work):
        speeds = {other.contender: other.tokens_per_s for other in timings if other.work == timing.work}
        speed, peer = timing.tokens_per_s, max(speeds.get(name, 0) for name in PEERS)
        rows.append(
            {
                "work": timing.work,
                "contender": timing.contender,
                "tokens/s": f"{speed:,.0f}",
                "spread": timing.spread and f"{timing.spread:.1%}",
                "GiB": timing.peak_gib and f"{timing.peak_gib:.1f}",
                "of floor": "floor" in speeds and f"{speed / speeds['floor']:.1%}",
                "to best peer": peer and f"{speed / peer:.2f}x",
                "to unshared": UNSHARED in speeds and f"{speed / speeds[UNSHARED]:.2f}x",
            }
        )
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    table = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(str(row[name] or "") for name in columns))
    return table
