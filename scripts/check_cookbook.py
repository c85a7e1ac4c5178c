"""Runs tinker-cookbook's recipes, unmodified, on a `lorafit server` that it starts on loopback.

usage: $(scripts/cookbook_env.sh) -m scripts.check_cookbook [--model M] [--only NAME]... OUTPUT [KEY=VALUE]...

`--only learns` is not run otherwise. It trains by the arithmetic recipe, and fails unless the reward rises.
"""

import argparse
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import fmean

from tests.server.launch import Server
from tests.server.recipes import RECIPES, Cookbook

STEPS, ENDS = 12, 3


def learns(book: Cookbook) -> dict[str, list[float]]:
    """Compares the first steps' reward with the last's. Each step has sums that no earlier one had."""
    words = ["groups_per_batch=4", "group_size=8", "max_tokens=5", "learning_rate=3e-4", "eval_every=0", "save_every=0"]
    rows = book.run("learns", "math_rl.train", *words, steps=STEPS)
    found = {key: [row[f"env/all/{key}"] for row in rows] for key in ("reward/total", "correct")}
    ends = {key: [round(fmean(each[:ENDS]), 3), round(fmean(each[-ENDS:]), 3)] for key, each in found.items()}
    assert ends["reward/total"][1] > ends["reward/total"][0], found
    return ends


def main() -> None:
    checks = RECIPES | {"learns": learns}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", action="append", choices=checks)
    args = parser.parse_intermixed_args()

    output, failed = args.output.absolute(), []
    book = Cookbook(args.model, output)
    command = (sys.executable, "-m", "lorafit")
    with Server(args.model, output / "server", *args.settings, command=command) as server, server.as_default():
        for name in args.only or RECIPES:
            start = time.monotonic()
            log = (output / f"{name}.log").open("w")  # the cookbook's loggers keep it
            try:
                with redirect_stdout(log), redirect_stderr(log):
                    found = checks[name](book)
            except Exception as error:  # the other recipes still run
                failed.append(name)
                found = f"FAILED, {type(error).__name__}: {error}"
            print(f"{name}: {found}, in {time.monotonic() - start:.0f} s", flush=True)
        (output / "server.log").write_text(server.output)
    sys.exit(f"Failed: {', '.join(failed)}. The logs are in {output}." if failed else 0)


if __name__ == "__main__":
    main()
