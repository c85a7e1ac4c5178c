"""The share of a step that goes to sending commands to the ranks.

    python -m scripts.measure_commands [RECIPE] [KEY=VALUE]... [--nproc N]

It runs the recipe, by default the SFT quickstart, and sets the time that rank 0 waits between steps against a step's.
That wait holds the step's reply, writing its metrics, the check for a signal, and sending the next batch.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from lorafit.api.planning import checked_plan
from lorafit.api.rows import load_rows
from lorafit.cli.arguments import recipes_and_overrides
from lorafit.config.load import load_draft
from lorafit.engine.engine import Engine
from lorafit.engine.launch.launcher import Launcher
from lorafit.engine.rank import Rank
from lorafit.run import Run
from lorafit.tasks import sft

BRIEFLY = ["train.steps=8", "data.eval=null", "train.eval_every=null"]


class TimedRank(Rank):
    spans: list[tuple[float, float]] = []  # noqa: RUF012  (a process has one)

    def forward_backward(self, *arguments: Any) -> None:
        self.began = time.perf_counter()
        super().forward_backward(*arguments)

    def step(self, *arguments: Any) -> Any:
        result = super().step(*arguments)
        self.spans.append((self.began, time.perf_counter()))
        return result

    def timed(self) -> list[tuple[float, float]]:
        return self.spans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=["sft-quickstart"])
    parser.add_argument("--nproc", type=int, default=1)
    arguments = parser.parse_args()
    [recipe], overrides = recipes_and_overrides(arguments.words)
    with tempfile.TemporaryDirectory() as output:
        draft = load_draft(recipe, [*BRIEFLY, *overrides], {"output_dir": output})
        config, plan = checked_plan(draft, arguments.nproc)
        launcher = Launcher(Path(output, "logs", "ranks.log"), entry="scripts.measure_commands:TimedRank")
        with Engine(plan, launcher=launcher) as engine:
            with Run(config, engine, load_rows(config, engine.renderer), told_to_stop=launcher.told_to_stop) as run:
                sft.train(run)
            spans = launcher.ranks.submit("timed").result()
    step = statistics.median(end - start for start, end in spans[1:])
    idle = statistics.median(after[0] - before[1] for before, after in pairwise(spans[1:]))
    print(f"A step takes {step * 1e3:.0f} ms, and rank 0 waits {idle * 1e3:.1f} ms between steps: {idle / step:.2%}.")


if __name__ == "__main__":
    main()
