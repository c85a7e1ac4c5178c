"""One step of `lorafit grpo`, which first syncs a large update and undoes it, and fails unless vLLM follows."""

import json
import subprocess

from lorafit.config.rollout import RolloutConfig
from lorafit.doctor.checks import Row
from lorafit.doctor.launcher import PATIENCE, Workspace
from lorafit.plan.rollout import vllm_executable

NAME = "vLLM sync"


def check_sync(ranks: int, space: Workspace) -> Row:
    if not vllm_executable(RolloutConfig()):
        return Row(NAME, "not run", "vLLM is not installed")
    if not (space.models / "dense").exists():
        return Row(NAME, "not run", "the ranks made no model")
    rows, recipe, run = (space.path / name for name in ("prompts.jsonl", "sync.yaml", "run"))
    rows.write_text("".join(json.dumps({"prompt": f"Count from {n}."}) + "\n" for n in range(2 * ranks)))
    settings = {
        "model": {"path": str(space.models / "dense")},
        "data": {"train": str(rows), "max_length": 128},
        "train": {"steps": 1, "batch_size": 2 * ranks, "compile": False},
        "grpo": {"reward": {"name": "regex", "args": {"pattern": r"\d"}}, "reward_workers": 1},
        "rollout": {"engine": "vllm", "max_new_tokens": 8, "vllm_args": {"enforce_eager": True}},
    }
    recipe.write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8")
    words = ["lorafit", "grpo", str(recipe), f"--nproc={ranks}", "--nnodes=1", f"--output={run}"]
    try:
        with space.running(words, {}) as process:
            status = process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        return Row(NAME, "FAILED", f"no result in {PATIENCE} s")
    if status:
        errors = [line.removeprefix("error: ") for line in space.output().splitlines() if line.startswith("error: ")]
        return Row(NAME, "FAILED", errors[0] if errors else f"lorafit grpo ended with status {status}")
    kl = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["rollout_kl"]
    return Row(NAME, "ok", f"it followed a trial update and its undoing; KL from the trainer {kl:.1e}")
