"""Times rounds of episodes whose environment sleeps for very uneven times.

    python -m scripts.measure_episodes

Each of 16 episodes takes 4 turns with a tiny random model. One step sleeps for up to 20 s, and the rest for 0.1 s.
"""

import json
import random
import tempfile
import time
from pathlib import Path

import lorafit
from tests.grpo import make_project, read_rollouts
from tests.models import save_tiny_model

TURNS = 4


class Sleeper:
    def reset(self) -> None:
        chance = random.SystemRandom()  # the global generator is the same within a group
        self.naps = [0.1] * TURNS
        self.naps[chance.randrange(TURNS)] = chance.uniform(0, 20)
        self.left = self.naps.copy()

    def step(self, reply: str) -> tuple[str, float, bool]:
        time.sleep(self.left.pop(0))
        return json.dumps([round(nap, 1) for nap in self.naps]), 0.0, not self.left

    def get_reward(self) -> float:
        return sum(self.naps)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        recipe = make_project(folder, save_tiny_model(folder / "tiny", "qwen3"))
        run = lorafit.grpo(
            recipe,
            output=folder / "run",
            data={"max_length": 400},
            train={"steps": 3, "batch_size": 4},
            grpo={"environment": Sleeper, "reward": [], "max_turns": TURNS},
        )
        for line in run.metrics:
            episodes = [row for row in read_rollouts(run.output) if row["step"] == line["step"]]
            naps = [json.loads(row["messages"][2]["content"]) for row in episodes]
            slowest, in_step = max(row["reward"] for row in episodes), sum(map(max, zip(*naps, strict=True)))
            print(f"round {line['sample_s']:.1f} s, slowest episode {slowest:.1f} s, turn by turn {in_step:.1f} s")


if __name__ == "__main__":
    main()
