"""`lorafit benchmark`."""

import json
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from lorafit.benchmark.work import SYNTHETIC, UNRELATED, real_rows
from lorafit.cli.console import console
from lorafit.config.load import load_config
from lorafit.errors import InputError, RunError
from lorafit.models.files import read_config
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan

if TYPE_CHECKING:
    from lorafit.benchmark.measure import Timing

UNSHARED = "lorafit-unshared"
# Each contender's own recipe keys.
CONTENDERS = {
    "lorafit": [],
    UNSHARED: ["train.share_prefixes=false"],
    "lorafit-fp8": ["model.quantize=fp8"],
    "floor": [],
    "peft": [],
    "liger": [],
    "unsloth": [],
}
PEERS = {"peft": ["peft"], "liger": ["peft", "liger_kernel"], "unsloth": ["unsloth"]}  # and the packages they need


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
    with tempfile.TemporaryDirectory() as scratch:
        keys = [f"data.max_length={tokens}", f"train.micro_batch_tokens={tokens}", *(overrides or ())]
        keys += [] if any(key.startswith("recompute.") for key in keys) else ["recompute.granularity=none"]
        flags = {"model.path": model, "data.train": data or __file__}
        config = load_config(None, keys, flags)
        flags["model.path"] = _with_layers(model, layers, Path(scratch)) if layers else model
        plan = make_plan(load_config(None, keys, flags).engine_settings(), 1, check_memory=False)
        if plan.shape is None:
            raise InputError(f"{model}: the benchmark needs a family that the Megatron backend knows.")
        works = [SYNTHETIC[kind](plan.shape.vocab, tokens, batches) for kind in kinds]
        works += [real_rows(config, batches)] if data else []

        from lorafit.benchmark.measure import Timing, measure_apart

        results: list[Timing | str] = []
        for name in names:
            own = [each for each in works if name != "floor" or each.name == "long"]
            if reason := next(_reasons_to_skip(name, plan), None if own else "it is for the work `long` alone"):
                console.print(f"Leaving out {name}: {reason}.")
                continue
            settings = load_config(None, [*keys, *CONTENDERS[name]], flags).engine_settings()
            own_plan = make_plan(settings, 1, check_memory=False)
            for result in measure_apart(name, own_plan, own, rounds, profile and name.startswith("lorafit")):
                results.append(result)
                console.print(result if isinstance(result, str) else _line(result))
    console.print(f"\n{model}, {plan.shape.layers} layers, {plan.dtype}, on {_machine(plan)}")
    console.print(_table([result for result in results if isinstance(result, Timing)]))
    if failures := [result for result in results if isinstance(result, str)]:
        raise RunError("\n".join(failures))


def _chosen(flag: str, stated: str | None, known: list[str]) -> list[str]:
    names = [name.strip() for name in stated.split(",")] if stated else known
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{flag}: there is no {unknown[0]!r}. Choose from {', '.join(known)}.")
    return names


def _with_layers(model: str, layers: int, folder: Path) -> str:
    config = read_config(model)
    text = config.get("text_config") or config
    text["num_hidden_layers"] = layers
    text.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _reasons_to_skip(name: str, plan: Plan) -> Iterator[str]:
    if name in ("lorafit-fp8", "floor", "liger", "unsloth") and plan.gpu is None:
        yield "it needs a GPU"
    yield from (f"{package} is not installed" for package in PEERS.get(name, ()) if not find_spec(package))
    if name in ("floor", "lorafit-fp8") and plan.shape and plan.shape.experts:
        yield "it is for dense models"
    if name == "floor" and plan.shape and plan.shape.delta_net:
        yield "it is for models with attention in every layer"
    if name in ("floor", "lorafit-fp8") and plan.dtype != "bfloat16":
        yield "it needs bfloat16"
    if name == "lorafit-fp8" and plan.kernel("fp8") != "scaled_mm":
        yield "this GPU has no FP8"


def _machine(plan: Plan) -> str:
    import torch

    return f"{plan.gpu.name if plan.gpu else f'{torch.get_num_threads()} CPU threads'}, torch {torch.__version__}"


def _line(timing: "Timing") -> str:
    line = (
        f"{timing.contender}, {timing.work}: {timing.tokens_per_s:,.0f} tokens/s, ready in {timing.first_step_s:.0f} s"
    )
    return f"{line}\n{timing.profile}" if timing.profile else line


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
