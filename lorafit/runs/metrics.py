"""A run's metrics: one line for each step in metrics.jsonl, and copies for TensorBoard and Weights & Biases."""

import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorafit.config.changes import shareable
from lorafit.config.schema import Config
from lorafit.config.yaml_text import nested
from lorafit.errors import InputError
from lorafit.runs.files import open_private, replace_text, writing
from lorafit.runs.folder import RunFolder

type Log = Callable[[dict[str, float]], None]


def as_json(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def append_metrics(path: Path, metrics: dict[str, float]) -> None:
    line = json.dumps(as_json(metrics))
    with writing(path), open(path, "a", encoding="utf-8", opener=open_private) as file:
        file.write(line + "\n")


def read_metrics(path: Path, step: float = math.inf) -> list[dict[str, Any]]:
    """Read the lines up to `step`, less one that a kill left half-written."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            if (metrics := json.loads(line))["step"] <= step:
                kept.append(metrics)
    return kept


def rewind_metrics(path: Path, step: int) -> None:
    """Drop what came after a checkpoint: those steps are about to be taken again."""
    replace_text(path, "".join(json.dumps(metrics) + "\n" for metrics in read_metrics(path, step)))


def logger_problems(config: Config) -> Iterator[str]:
    for name in config.train.loggers:
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # without an origin it is only a folder of logs
            yield f"train.loggers: {name} is not installed; run `pip install {name}`"


@contextmanager
def open_loggers(config: Config, step: int) -> Iterator[Log]:
    """`step` is the number of steps already taken."""
    with ExitStack() as stack:
        logs = []
        if "wandb" in config.train.loggers:  # first: if it refuses, TensorBoard has not yet hidden an earlier run
            logs.append(stack.enter_context(_wandb(config, step)))
        if "tensorboard" in config.train.loggers:
            logs.append(stack.enter_context(_tensorboard(RunFolder(config.output_dir).tensorboard, step)))

        def log_everywhere(metrics: dict[str, float]) -> None:
            for log in logs:
                log(metrics)

        yield log_everywhere


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name != "step":
                writer.add_scalar(name, value, int(metrics["step"]))

    # The purge hides what an interrupted run logged after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10) as writer:
        yield log


@contextmanager
def _wandb(config: Config, step: int) -> Iterator[Log]:
    import wandb

    folder = RunFolder(config.output_dir)
    if step and folder.wandb_id.exists():  # a resumed run continues the same W&B run
        run_id = folder.wandb_id.read_text()
    else:
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "lorafit"),
            name=os.environ.get("WANDB_NAME", folder.path.name),
            id=run_id,
            resume="allow",
            dir=folder.path,
            config=nested(shareable(config.as_recipe())),
            # W&B would also upload the command line, which may hold a key.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True, save_code=False, disable_git=True),
        )
    except wandb.Error as error:
        raise InputError(f"train.loggers: wandb did not start: {error}. Log in, or set WANDB_MODE=offline") from error
    with run:
        replace_text(folder.wandb_id, run_id)
        run.define_metric("*", step_metric="step")  # W&B's own counter cannot go back, and a resumed run's step does
        yield run.log
