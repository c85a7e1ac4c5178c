"""`lorafit server`."""

import logging
import re
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from lorafit.cli.console import console, printable
from lorafit.engine.launch.launcher import Launcher
from lorafit.engine.launch.nodes import find_nodes
from lorafit.errors import InputError
from lorafit.plan.gpus import nproc_problems
from lorafit.runs.folder import RunFolder

log = logging.getLogger(__name__)

EXTRA = ("fastapi", "pyrage", "tinker", "uvicorn")
WORDS = "Settings such as server.max_rank=128, data.max_length=16384 or parallel.tensor=2."
OUTPUT = "Where checkpoints go. [default: runs/server-MODEL]"


def server(
    model: Annotated[str, typer.Argument(help="The base model: a hub id or a folder.")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help=WORDS)] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    output: Annotated[Path | None, typer.Option(metavar="DIR", help=OUTPUT)] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks on each node. [default: its GPUs]")] = None,
    nnodes: Annotated[int | None, typer.Option(min=1, help="Nodes in the job. [default: Slurm's, or 1]")] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, help="This node's number, from 0.")] = None,
    rdzv_endpoint: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where nodes meet node 0.")] = None,
    no_memory_check: Annotated[bool, typer.Option("--no-memory-check", help="Run though it may not fit.")] = False,
) -> None:
    """Serve the Tinker SDK: many clients train and sample LoRA adapters on one base model."""
    if missing := [name for name in EXTRA if not find_spec(name)]:
        raise InputError(f'The server needs {", ".join(missing)}. In lorafit\'s checkout: pip install ".[server]"')
    if problems := list(nproc_problems(nproc)):
        raise InputError(*problems)
    from lorafit.server.settings import server_plan

    name = re.sub(r"[^\w.-]", "-", Path(model).absolute().name)
    folder = RunFolder((output or Path("runs", f"server-{name}")).expanduser().absolute())
    nodes, words = find_nodes(nnodes, node_rank, rdzv_endpoint), words or []
    settings, plan = server_plan(
        model, words, folder.path, nproc and nproc * nodes.count, nodes.count, not no_memory_check
    )
    for reason in plan.reasons:
        log.info("Chose %s", reason)
    for warning in plan.warnings:
        log.warning("%s", warning)
    launcher = Launcher(folder.logs / f"node-{nodes.rank}.log", nodes, request={"MODEL": model, "KEY=VALUE": words})
    if nodes.rank:
        launcher.signals.can_save = True  # node 0 saves, and then ends these ranks
        with launcher.signals.listening():
            launcher.host(plan)
        return

    def ready(url: str, key: str | None) -> None:
        limits = launcher.plan.settings
        lines = [
            f"Serving {settings.name}: {limits.data.max_length:,} tokens a sequence, sampled by {plan.sampler}.",
            f"Memory holds {limits.usage.adapters} adapters of rank {limits.lora.rank}; more wait on disk.",
            f"Checkpoints go to {folder.path}. Ctrl-C saves the open adapters, and stops.\n",
            f"export TINKER_BASE_URL={shlex.quote(url)}",
            f"export TINKER_API_KEY={key or '$LORAFIT_API_KEY'}\n",
        ]
        console.print(printable("\n".join(lines)))

    log.info("Loading %s.", model)
    from lorafit.server.serve import serve  # imports torch

    serve(settings, plan, launcher, host, port, ready)
