"""Runs tinker-cookbook's recipes, unmodified, on a `lorafit server` that it starts on loopback.

usage: $(scripts/cookbook_env.sh) -m scripts.check_cookbook [--model M] [--only NAME]... OUTPUT [KEY=VALUE]...

`--only learns`, which is not run otherwise, trains by the arithmetic recipe, and fails unless the reward rises.
"""

import argparse
import asyncio
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import tinker
from tinker_cookbook.completers import TinkerTokenCompleter
from tinker_cookbook.recipes.math_rl.arithmetic_env import ArithmeticDataset
from tinker_cookbook.renderers import get_renderer
from tinker_cookbook.rl.rollouts import do_group_rollout
from tinker_cookbook.tokenizer_utils import get_tokenizer

from tests.server.launch import Server
from tests.server.recipes import RECIPES, Cookbook

STEPS, HELD_OUT, MAX_TOKENS = 12, 96, 5


def learns(book: Cookbook) -> dict[str, str]:
    """Scores the base and the last sampler on the same sums, by the recipe's own environment."""
    words = ["groups_per_batch=8", "group_size=8", f"max_tokens={MAX_TOKENS}", "learning_rate=3e-4", "eval_every=0"]
    book.run("learns", "math_rl.train", *words, steps=STEPS)
    sums = ArithmeticDataset(HELD_OUT, get_renderer("role_colon", get_tokenizer(book.model)), group_size=1)

    async def rewards(sampler: tinker.SamplingClient) -> np.ndarray:
        policy = TinkerTokenCompleter(sampler, MAX_TOKENS)
        groups = await asyncio.gather(*(do_group_rollout(each, policy) for each in sums.get_batch(STEPS)))
        return np.array([group.get_total_rewards()[0] for group in groups])

    with tinker.ServiceClient() as service:
        paths = (None, book.lines("learns", "checkpoints")[-1]["sampler_path"])
        before, after = (
            asyncio.run(rewards(service.create_sampling_client(each, book.model).result())) for each in paths
        )
    error = (after - before).std(ddof=1) / HELD_OUT**0.5
    found = {"reward": f"{before.mean():.2f} -> {after.mean():.2f}", "standard error of the rise": f"{error:.2f}"}
    assert after.mean() - before.mean() > 2 * error, found
    return found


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
