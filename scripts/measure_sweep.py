"""Run a sweep of four short runs on SmolLM2-135M-Instruct, then the four singly; compare their results and times.

    python -m scripts.measure_sweep [KEY=VALUE]...

A dry run first fills the caches of the model and the tokens, so that neither side pays for them.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import numpy as np

from lorafit.config.load import shipped
from tests.commands import adapter_of, curve, read_metrics

RATES, RANKS = ("1e-4", "3e-4"), ("8", "16")
SETTINGS = ("train.steps=3", "train.epochs=1", "train.batch_size=2")
HELD_OUT_ROWS = 4
TOLERANCE = 1e-5


def timed(*words: object) -> np.ndarray:
    """Seconds by the clock, and on the CPU in all of the command's processes."""

    def now() -> np.ndarray:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])

    began = now()
    subprocess.run([sys.executable, "-m", "lorafit", *map(str, words)], check=True)
    return now() - began


def differences(run: Path, alone: Path) -> tuple[float, float]:
    """The largest, relative in the metrics, and in a weight as a share of its tensor's largest."""
    ours, theirs = (np.array([*curve(each), read_metrics(each)[-1]["eval_loss"]]) for each in (run, alone))
    weights = adapter_of(run)
    misses = (np.abs(weights[name] - tensor).max() / np.abs(tensor).max() for name, tensor in adapter_of(alone).items())
    return float((np.abs(ours - theirs) / np.abs(theirs).clip(1e-30)).max()), float(max(misses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    overrides, recipe = parser.parse_args().overrides, shipped()["sft-quickstart"]
    with tempfile.TemporaryDirectory() as scratch, (recipe.parent / "data/quickstart-eval.jsonl").open() as rows:
        folder = Path(scratch)
        (folder / "eval.jsonl").write_text("".join(islice(rows, HELD_OUT_ROWS)))
        command = ["sft", recipe, f"data.eval={folder}/eval.jsonl", *SETTINGS, *overrides]
        grid = [f"--sweep=optimizer.lr={','.join(RATES)}", f"--sweep=lora.rank={','.join(RANKS)}"]
        timed(*command, *grid, f"--output={folder}/sweep", "--dry-run")
        swept, singly, found = timed(*command, *grid, f"--output={folder}/sweep"), np.zeros(2), {}
        for lr, rank in product(RATES, RANKS):
            name = f"rank-{rank}_lr-{lr}"
            singly += timed(*command, f"optimizer.lr={lr}", f"lora.rank={rank}", f"--output={folder / name}")
            found[name] = differences(folder / "sweep" / name, folder / name)
    for name, (clock, cpu) in {"four runs": singly, "the sweep": swept, "saved": singly - swept}.items():
        print(f"{name}: {clock:.0f} s by the clock, {cpu:.0f} s of CPU")
    print("Largest differences in the metrics and the weights:", json.dumps(found))
    if not np.max(list(found.values())) <= TOLERANCE:
        sys.exit(f"The sweep's points are not within {TOLERANCE} of the single runs.")


if __name__ == "__main__":
    main()
