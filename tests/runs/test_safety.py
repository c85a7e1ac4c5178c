"""A run loses no step to an error, records only what is true, and shares no key."""

import json
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import cached_assets_path
from safetensors.torch import load_file, save_file

from lorafit import Adapter
from lorafit import run as run_module
from lorafit.runs.fingerprint import adapter_fingerprint
from tests import grpo
from tests.commands import checkpoints_of, curve, invoke, make_project, read_metrics

SECRET = "sk-very-secret"
# It fails on the rows, or from the call, that a file beside it names.
REWARD = """\
import pathlib

def score(completion, prompt, api_key=None):
    folder = pathlib.Path(__file__).parent
    with (folder / "calls").open("a") as calls:
        calls.write(".")
    limit, prompts = eval((folder / "fails").read_text())
    if (folder / "calls").stat().st_size > limit and (not prompts or prompt in prompts):
        raise ValueError("the judge is down")
    return sum(map(str.isupper, completion)) / 8
"""


@pytest.fixture
def sft_recipe(tiny, tmp_path, monkeypatch, here):
    monkeypatch.chdir(tmp_path)
    return make_project(tmp_path, tiny("qwen3"))


@pytest.fixture
def grpo_words(tiny, tmp_path, monkeypatch, here):
    monkeypatch.chdir(tmp_path)
    Path("judge.py").write_text(REWARD)
    Path("fails").write_text("10**9, []")
    return ["grpo", grpo.make_project(tmp_path, tiny("qwen3")), "grpo.reward=judge.py:score"]


def run(*words, status=0):
    result = invoke(*words)
    assert result.exit_code == status, result.output
    return result.output


def test_a_reward_that_starts_to_fail_costs_no_step(grpo_words):
    run(*grpo_words, "--output=unbroken")
    Path("calls").unlink()
    Path("fails").write_text("24, []")  # two steps of 12 samples
    assert "the judge is down" in run(*grpo_words, "--output=run", status=1)
    assert checkpoints_of("run") == ["step-000002"]
    Path("fails").write_text("10**9, []")
    run(*grpo_words, "--output=run", "--resume")
    assert curve("run") == curve("unbroken")


def test_a_step_is_saved_before_it_is_evaluated_and_a_resume_evaluates_it(grpo_words):
    words = [*grpo_words, "data.eval=eval.jsonl", "train.steps=2", "train.eval_every=null"]
    run(*words, "--output=unbroken")
    held_out = [json.loads(line)["prompt"] for line in Path("eval.jsonl").read_text().splitlines()]
    Path("calls").unlink()
    Path("fails").write_text(f"5, {held_out}")  # the start is still scored
    run(*words, "--output=run", status=1)
    assert checkpoints_of("run") == ["step-000002"] and len(read_metrics("run")) == 2
    Path("fails").write_text("10**9, []")
    run(*words, "--output=run", "--resume")
    assert curve("run") == curve("unbroken")
    assert read_metrics("run")[-1]["eval_reward"] == read_metrics("unbroken")[-1]["eval_reward"]
    assert Path("run/result.json").read_text() == Path("unbroken/result.json").read_text()


def test_slow_steps_are_saved_within_half_an_hour(sft_recipe, monkeypatch):
    now, step = [0.0], Adapter.step

    def slow_step(*arguments):
        now[0] += 11 * 60
        return step(*arguments)

    monkeypatch.setattr(Adapter, "step", slow_step)
    monkeypatch.setattr(run_module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    run("sft", sft_recipe, "train.steps=5", "--output=run")
    assert checkpoints_of("run") == ["step-000002", "step-000004", "step-000005"]


def test_a_resume_that_takes_no_step_rewrites_nothing_and_one_that_does_is_on_the_card(sft_recipe):
    run("sft", sft_recipe, "--output=run")
    before = {path: path.read_bytes() for path in [Path("run/adapter/README.md"), Path("run/config.yaml")]}
    run("sft", "run", "--resume", "optimizer.lr=0.5")
    assert {path: path.read_bytes() for path in before} == before
    run("sft", "run", "--resume", "optimizer.lr=0.001", "train.epochs=2")
    assert "After step 3, optimizer.lr was 0.003 and is now 0.001" in Path("run/adapter/README.md").read_text()


@pytest.mark.parametrize("more", [[], ["data.eval=eval.jsonl"]])
def test_a_last_step_that_diverges_fails_and_leaves_nothing_to_export(sft_recipe, more):
    output = run("sft", sft_recipe, "train.steps=1", "optimizer.lr=1e30", *more, "--output=run", status=1)
    assert "has diverged" in output and "vllm serve" not in output
    assert not Path("run/adapter").exists() and not checkpoints_of("run")


def test_an_adapter_is_known_by_its_tensors(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-2-tasks/exported", tmp_path / "adapter")
    before, tensors = adapter_fingerprint(folder), load_file(file := folder / "adapter_model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, file, {"other": "metadata"})
    assert adapter_fingerprint(folder) == before
    last = tensors[max(tensors)].view(-1)
    last[-1] = torch.nextafter(last[-1], last[-1] + 1)
    save_file(tensors, file)
    assert adapter_fingerprint(folder) != before


def test_keys_and_rows_are_only_in_files_that_are_the_owners_alone(grpo_words, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
        "DATA_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    reward = f"grpo.reward={{name: 'judge.py:score', args: {{api_key: {SECRET}}}}}"
    monkeypatch.setattr("sys.argv", ["lorafit", reward])
    run(*grpo_words[:2], f"--sweep={reward}", "train.steps=1", "train.loggers=[wandb]", "--output=out")
    wandb.teardown()
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {path.name for path in files if SECRET.encode() in path.read_bytes()} == {
        "config.yaml",
        "checkpoint.json",
        "sweep.json",
    }
    assert SECRET not in "".join(map(str, files))
    shared = {
        path
        for path in files
        if path.stat().st_mode & stat.S_IROTH and "wandb" not in path.parts and path.stat().st_size
    }
    assert {"adapter" if "adapter" in path.parts else path.name for path in shared} == {"adapter", "report.html"}
    cache = cached_assets_path("lorafit", "tokens", "any").parent
    assert not any(path.stat().st_mode & 0o077 for path in [*cache.glob("*-*"), *cache.glob("*/whole/*")])
