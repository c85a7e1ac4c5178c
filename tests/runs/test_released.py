"""What lorafit 0.1.0 computed and wrote. The files in the fixture are its own, and are never to be written again."""

import json
import shutil
from pathlib import Path

import pytest

from tests import commands, grpo
from tests.commands import train_here
from tests.engines import train_on

FIXTURE = Path(__file__).parent / "format-1-grpo"
RECORDED = json.loads((FIXTURE / "recorded.json").read_text())  # each step's loss and gradient norm, on a CPU
RECIPES = {"sft": FIXTURE / "sft.yaml", "grpo": FIXTURE / "recipe.yaml"}
LAYOUTS = {
    "data": [],
    "tensor": ["parallel.tensor=2"],
    "pipeline": ["parallel.pipeline=2", "recompute.granularity=full"],
    "fsdp2": ["backend=fsdp2"],
}


@pytest.fixture(autouse=True)
def on_a_cpu(world):
    if world.device.type != "cpu":
        pytest.skip("a GPU rounds, and draws samples, in its own way")


def figures(run):
    return [line[name] for line in commands.read_metrics(run) for name in ("loss", "grad_norm")]


def recorded(name):
    return pytest.approx(RECORDED[name], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("task", RECIPES)
def test_one_rank_gives_the_released_figures(world, task, tmp_path):
    assert figures(train_here(world, RECIPES[task], tmp_path)) == recorded(f"{task}, one rank")


@pytest.mark.parametrize("task", RECIPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_give_the_released_figures(two_ranks, task, layout, tmp_path):
    assert figures(train_on(two_ranks, RECIPES[task], tmp_path, *LAYOUTS[layout])) == recorded(f"{task}, {layout}")


def test_a_grpo_run_that_stopped_with_batches_waiting_still_resumes(world, tmp_path):
    run = shutil.copytree(FIXTURE / "stopped", tmp_path / "run")
    train_here(world, RECIPES["grpo"], run, resume=True)
    assert figures(run) == recorded("grpo, one rank")
    versions = [row["version"] for row in grpo.read_rollouts(run)[::6]]
    assert versions[0] == versions[1] == versions[2] != versions[3]  # steps 2 and 3 took the batches that waited
