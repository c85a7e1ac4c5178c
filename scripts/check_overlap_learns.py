"""Trains a recipe on-policy and with `rollout.overlap: 4`, for several seeds, and compares the held-out rewards.

    python scripts/check_overlap_learns.py RECIPE OUTPUT [--seeds 0,1,2] [KEY=VALUE]...

The held-out answers are sampled at temperature 1, since what these recipes teach shows less in greedy ones.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

OVERLAPS = (0, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", default="0,1,2")
    args = parser.parse_intermixed_args()
    sweep = ["--sweep", f"train.seed={args.seeds}", "--sweep", f"rollout.overlap={','.join(map(str, OVERLAPS))}"]
    words = ["train.eval_every=null", "eval.temperature=1", *args.overrides, *sweep, "--output", str(args.output)]
    subprocess.run([sys.executable, "-m", "lorafit", "grpo", args.recipe, *words], check=True, stdout=sys.stderr)

    points = json.loads((args.output / "sweep.json").read_text())["points"]
    for overlap in OVERLAPS:
        folders = [args.output / each["name"] for each in points if each["settings"]["rollout.overlap"] == overlap]
        runs = [list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())) for folder in folders]
        rewards = [lines[-1]["eval_reward"] for lines in runs]
        age = fmean(line["staleness"] for lines in runs for line in lines)
        seconds = fmean(sum(line["step_s"] for line in lines) for lines in runs)
        listed = ", ".join(f"{reward:.2f}" for reward in rewards)
        print(
            f"overlap {overlap}: reward {listed} (mean {fmean(rewards):.2f}), staleness {age:.1f}, {seconds:.0f} s each"
        )


if __name__ == "__main__":
    main()
