"""Runs the GRPO quickstart on each sampler and in each sync mode, and fails unless every run doubles its reward.

usage: check_grpo_learns.py [--vllm PROGRAM] [--only NAME]... OUTPUT

The reward before is that of one sample of the untrained model for each of the 81 sums, from a run whose rate is too
small to change it. The reward after is the mean over a run's last 10 of 30 steps, which is 80 samples.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from lorafit.config.load import shipped

LAST_STEPS = 10
RUNS = {
    f"{engine}-{mode}": [f"rollout.engine={engine}", f"rollout.merge_lora={mode == 'merged'}"]
    for engine in ("transformers", "vllm")
    for mode in ("merged", "adapter")
}
RECIPE = shipped()["grpo-quickstart"]
UNTRAINED = [
    "optimizer.lr=1e-30",
    "train.steps=1",
    "eval.temperature=1",
    "data.eval_fraction=null",
    f"data.eval={RECIPE.parent}/data/sums.jsonl",
]


def run(folder: Path, settings: list[str]) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "lorafit", "grpo", str(RECIPE), *settings]
    subprocess.run([*command, "--output", str(folder), "--overwrite"], check=True, stdout=sys.stderr)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--only", action="append", choices=RUNS)
    args = parser.parse_args()

    before = run(args.output / "untrained", UNTRAINED)[0]["eval_reward"]
    doubled = []
    for name in args.only or RUNS:
        start = time.monotonic()
        lines = run(args.output / name, RUNS[name] + [f"rollout.executable={args.vllm}"] * name.startswith("vllm"))
        after = fmean(line["reward"] for line in lines[-LAST_STEPS:])
        doubled.append(after >= 2 * before > 0)
        print(
            f"{name}: reward {before:.2f} -> {after:.2f}, held out {lines[-1]['eval_reward']:.2f}, "
            f"largest rollout_kl {max(line['rollout_kl'] for line in lines):.1e}, "
            f"sync {fmean(line['sync_s'] for line in lines):.2f} s a step, {time.monotonic() - start:.0f} s in all",
            flush=True,
        )
    sys.exit(0 if all(doubled) else "Not every run doubled its reward.")


if __name__ == "__main__":
    main()
