"""What lorafit 0.1.0 computed and wrote. The files in the fixture are its own, and are never to be written again."""

import json
import shutil
from pathlib import Path

import pytest

from tests import commands, grpo
from tests.ranks import run_on_ranks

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


def train(world, task, output, settings):
    from lorafit.loops import grpo as grpo_loop
    from lorafit.loops import sft
    from lorafit.loops.job import Job

    plan = grpo.plan_for(RECIPES[task], output, *settings, ranks=world.size)
    {"sft": sft, "grpo": grpo_loop}[task].train(Job(plan, world))
    return world.on_leader(lambda: figures(output))


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    checks = {
        f"{task}, {name}": (train, {"task": task, "output": folder / task / name, "settings": settings})
        for task in RECIPES
        for name, settings in LAYOUTS.items()
    }
    return run_on_ranks(2, folder, checks)


@pytest.mark.parametrize("task", RECIPES)
def test_one_rank_gives_the_released_figures(world, task, tmp_path):
    assert train(world, task, tmp_path, []) == recorded(f"{task}, one rank")


@pytest.mark.parametrize("task", RECIPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_give_the_released_figures(on_two_ranks, task, layout):
    assert on_two_ranks[f"{task}, {layout}"][0] == recorded(f"{task}, {layout}")


def test_a_grpo_run_that_stopped_with_batches_waiting_still_resumes(world, tmp_path):
    run = shutil.copytree(FIXTURE / "stopped", tmp_path / "run")
    grpo.train_here(world, RECIPES["grpo"], run, resume=True)
    assert figures(run) == recorded("grpo, one rank")
    versions = [row["version"] for row in grpo.read_rollouts(run)[::6]]
    assert versions[0] == versions[1] == versions[2] != versions[3]  # steps 2 and 3 took the batches that waited
