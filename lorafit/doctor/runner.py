"""Runs the checks in a private folder, and gives a row for each result. It imports no torch."""

import json
import os
import sys
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from lorafit.config.engine import EngineSettings, RolloutConfig
from lorafit.doctor.checks import DENSE, PATIENCE, Check, CheckResult
from lorafit.engine.launch.commands import Assignment, Failure
from lorafit.engine.launch.launcher import Cluster
from lorafit.engine.launch.nodes import Nodes
from lorafit.errors import InputError, RunError
from lorafit.plan.planner import make_plan
from lorafit.plan.rollout import vllm_executable
from lorafit.processes import Child, exit_in_words
from lorafit.runs.files import open_log

RANK = "lorafit.doctor.rank:DoctorRank"
LOG_FILE, MODELS_FOLDER = "output.log", "models"
STARTING, ENDING, SYNC = "starting the ranks", "ending the ranks", "vLLM sync"


def run_on_ranks(checks: Sequence[Check], ranks: int, folder: Path) -> Generator[CheckResult]:
    """Yields each row when it is ready. After a check that crashes or hangs, new ranks run the rest."""
    waiting = list(checks)
    while waiting:
        doing = STARTING
        try:
            with _start_ranks(ranks, folder) as cluster:
                _call(cluster, "save_models", folder / MODELS_FOLDER)
                while waiting:
                    doing = waiting[0].name
                    yield from _call(cluster, "run", waiting.pop(0))
                doing = ENDING
        except (InputError, RunError) as error:
            yield CheckResult(doing, "FAILED", str(error).partition("\n")[0])
            if doing == STARTING:
                yield from (CheckResult(check.name, "not run", "") for check in waiting)
                return


def check_sync(ranks: int, folder: Path) -> CheckResult:
    """Takes one step of `lorafit grpo`, which fails unless vLLM first follows a large update and its undoing."""
    if not vllm_executable(RolloutConfig()):
        return CheckResult(SYNC, "not run", "vLLM is not installed")
    if not (folder / MODELS_FOLDER / "dense").exists():
        return CheckResult(SYNC, "not run", "the ranks made no model")
    rows, recipe, run = (folder / name for name in ("prompts.jsonl", "sync.yaml", "run"))
    rows.write_text("".join(json.dumps({"prompt": f"Count from {n}."}) + "\n" for n in range(2 * ranks)))
    settings = {
        "model": {"path": str(folder / MODELS_FOLDER / "dense")},
        "data": {"train": str(rows), "max_length": 128},
        "train": {"steps": 1, "batch_size": 2 * ranks, "compile": False},
        "grpo": {"reward": {"name": "regex", "args": {"pattern": r"\d"}}, "reward_workers": 1},
        "rollout": {"engine": "vllm", "max_new_tokens": 8, "vllm_args": {"enforce_eager": True}},
    }
    recipe.write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8")
    words = ["grpo", str(recipe), f"--nproc={ranks}", "--nnodes=1", f"--output={run}"]
    with open_log(folder / LOG_FILE) as log:
        start = log.tell()
        command = Child.run([sys.executable, "-P", "-m", "lorafit", *words], log, os.environ | _variables(folder))
    try:
        code = command.exit_code(PATIENCE)
    finally:
        command.end()
    if code is None:
        return CheckResult(SYNC, "FAILED", f"no result in {PATIENCE} s")
    if code:
        lines = (folder / LOG_FILE).read_bytes()[start:].decode(errors="replace").splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return CheckResult(SYNC, "FAILED", errors[0] if errors else f"lorafit grpo ended early ({exit_in_words(code)})")
    kl = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["rollout_kl"]
    return CheckResult(SYNC, "ok", f"it followed a trial update and its undoing; KL from the trainer {kl:.1e}")


def _start_ranks(ranks: int, folder: Path) -> Cluster:
    """A launch needs a plan, though each check then makes its own."""
    (folder / "config.json").write_text(json.dumps(DENSE))
    settings = EngineSettings.model_validate({"model": {"path": str(folder)}, "train": {"compile": False}})
    assignment = Assignment(make_plan(settings, ranks, check_memory=False), entry=RANK)
    return Cluster(assignment, Nodes(), folder / LOG_FILE, variables=_variables(folder))


def _variables(folder: Path) -> dict[str, str]:
    """The checks use no network, and no kernel's earlier pass from the user's cache."""
    return {"HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": str(folder / "cache")}


def _call(cluster: Cluster, method: str, argument: Any) -> Any:
    timer = threading.Timer(PATIENCE, cluster.fail, [Failure("run", [f"no result in {PATIENCE} s"])])
    timer.start()
    try:
        return cluster.submit(method, argument).result()
    finally:
        timer.cancel()
