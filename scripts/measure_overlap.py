"""Times GRPO with slow episodes, on-policy and with `rollout.overlap: 4`, colocated and not.

    python -m scripts.measure_overlap [--steps 10]

A tiny random model plays 4 groups of 4 episodes a step. The environment sleeps for 0.1 s, and in every eighth episode
for 80 times as long. The times are of the steps, without the start of the job.
"""

import argparse
import tempfile
from pathlib import Path

from lorafit.world import World
from tests.commands import read_metrics
from tests.engines import train_on
from tests.grpo import make_project
from tests.models import save_tiny_model

SLEEPER = """\
import time

class Sleeper:
    def step(self, reply):
        with open(__file__ + ".count", "ab", buffering=0) as episodes:
            episodes.write(b".")
            time.sleep(0.1 * (1 if episodes.tell() % 8 else 80))
        return "", len(set(reply)), True
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    steps, world = parser.parse_args().steps, World.join()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        recipe = make_project(folder, save_tiny_model(folder / "tiny", "qwen3"))
        (folder / "sleeper.py").write_text(SLEEPER)
        words = [f"grpo.environment={folder}/sleeper.py:Sleeper", "grpo.reward=[]", "optimizer.lr=1e-4"]
        words += [f"train.steps={steps}", "train.batch_size=4"]
        for colocate in (True, False):
            seconds = {}
            for overlap in (0, 4):
                more = [f"rollout.colocate={colocate}", f"rollout.overlap={overlap}"]
                lines = read_metrics(train_on(world, recipe, folder / "run", *words, *more))
                seconds[overlap] = total = sum(line["step_s"] for line in lines)
                idle = sum(line["trainer_idle_fraction"] * line["step_s"] for line in lines) / total
                oldest = max(line["staleness"] for line in lines)
                print(f"{' '.join(more)}: {total:.1f} s, staleness {oldest}, the trainer idle for {idle:.0%}")
            print(f"rollout.colocate={colocate}: {seconds[0] / seconds[4]:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
