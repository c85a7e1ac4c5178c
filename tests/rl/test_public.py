"""What a researcher does with `lorafit.rl`: copy a task and change it, or write a method from scratch."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lorafit import rl
from lorafit.tasks import grpo
from tests.commands import curve, read_metrics, run_to_end
from tests.grpo import make_project, read_rollouts

MANUAL = (Path(__file__).parents[2] / "docs/rl.md").read_text()


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))


@pytest.fixture
def run_script(here, monkeypatch):
    """Runs a script as `python SCRIPT WORDS` would, but on this process's rank."""

    def run(script, *words):
        monkeypatch.setattr(sys, "argv", list(map(str, [script, *words])))
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        return ended.value.code

    return run


def test_a_copy_of_grpo_with_one_line_changed_trains_and_resumes(recipe, here, run_script, tmp_path):
    script = Path(shutil.copy(grpo.__file__, tmp_path / "my_grpo.py"))
    script.write_text(script.read_text().replace("baseline = fmean(", "baseline = min("))
    words = [recipe, "grpo.steps_per_rollout=2", "train.steps=3", "--nproc=1", "--output"]
    assert run_script(script, *words, tmp_path / "whole") == 0
    advantages = [row["advantage"] for row in read_rollouts(tmp_path / "whole")]
    assert min(advantages) == 0 < max(advantages)

    here.stop_after = 1  # The rollout's second batch is then waiting.
    run_script(script, *words, tmp_path / "run")
    assert len(read_metrics(tmp_path / "run")) == 1
    run_to_end(*words, tmp_path / "run", "--resume", command=(sys.executable, script))
    assert curve(tmp_path / "run") == pytest.approx(curve(tmp_path / "whole"), rel=1e-4, abs=1e-6)
    assert (tmp_path / "run/adapter/adapter_model.safetensors").is_file()


def test_the_example_of_rejection_sampling_learns(recipe, run_script, tmp_path):
    example = Path(__file__).parents[2] / "examples/rejection_sampling.py"
    words = [recipe, "train.steps=8", "grpo.group_size=8", f"data.eval={recipe.parent}/eval.jsonl", "--nproc=1"]
    assert run_script(example, *words, "--output", tmp_path / "run") == 0
    first, *_, last = read_metrics(tmp_path / "run")
    assert min(last["reward"], last["eval_reward"]) > 1.5 * first["reward"]
    assert len(read_rollouts(tmp_path / "run")) == 8 * 3 * 8


def test_the_manual_has_every_public_name():
    assert [
        name for name in rl.__all__ if not (getattr(rl, name) and re.search(rf"`(with )?(rl\.)?{name}\b", MANUAL))
    ] == []


def test_a_worker_imports_neither_torch_nor_numpy():
    imports = "import sys, lorafit.rl.sandbox, lorafit.rl.hosted, lorafit.rl.reward_function"
    subprocess.run([sys.executable, "-c", f"{imports}; assert not {{'torch', 'numpy'}} & set(sys.modules)"], check=True)
