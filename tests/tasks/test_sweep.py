"""Sweeps, by the command and the function."""

import json
import signal

import numpy as np
import pytest

import lorafit
from lorafit.api import rows
from lorafit.engine.rank import Rank
from lorafit.engine.sampler import Sampler
from tests import grpo
from tests.commands import adapter_of, curve, invoke, make_project, read_metrics, train_here, write_sums

RATES = "--sweep=optimizer.lr=1e-3,3e-3"


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_project(tmp_path, tiny("qwen3"))


def sweep(recipe, *words, status=0, task="sft"):
    result = invoke(task, recipe, "--output=out", *words)
    assert result.exit_code == status, result.output
    return result.output


def statuses(folder):
    return {point["name"]: point["status"] for point in json.loads((folder / "sweep.json").read_text())["points"]}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts}


def assert_same_run(run, expected):
    assert curve(run) == pytest.approx(curve(expected), rel=1e-5)
    assert adapter_of(run).keys() == adapter_of(expected).keys()
    for name, tensor in adapter_of(expected).items():
        np.testing.assert_allclose(adapter_of(run)[name], tensor, atol=1e-5)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_each_point_is_the_run_that_it_would_be_alone_on_one_load(world, recipe, here, tmp_path, monkeypatch):
    bases, loads = count_calls(monkeypatch, Rank, "load_base"), count_calls(monkeypatch, rows, "load_rows")
    common = ["data.eval=eval.jsonl", "lora.dropout=0.1"]
    output = sweep(recipe, *common, "--sweep=lora.target_modules=[q_proj,v_proj],all-linear", "--sweep=lora.rank=2,8")
    assert (len(bases), len(loads)) == (1, 1)
    assert (here.plans[0].settings.lora.rank, here.plans[0].settings.lora.target_modules) == (8, "all-linear")
    scores = {}
    for label, targets in {"q_proj-v_proj": "[q_proj,v_proj]", "all-linear": "all-linear"}.items():
        for rank in (2, 8):
            name, own = f"rank-{rank}_target_modules-{label}", [f"lora.rank={rank}", f"lora.target_modules={targets}"]
            alone = train_here(world, recipe, tmp_path / name, *common, *own)
            assert_same_run(tmp_path / "out" / name, alone)
            scores[name] = read_metrics(alone)[-1]["eval_loss"]
    best = min(scores, key=scores.get)
    assert f"The best point is {best}, with eval_loss {scores[best]:.4f}" in output
    assert output.count("vllm serve") == 1 and f"--lora-modules {best}={tmp_path}/out/{best}/adapter" in output
    page = (tmp_path / "out/report.html").read_text()
    assert all(name in page for name in scores)
    assert invoke("report", "out", "--output=again.html").exit_code == 0
    assert (tmp_path / "again.html").read_text() == page


def test_grpo_points_share_a_sampler_and_equal_single_runs(world, tiny, here, tmp_path):
    recipe = grpo.make_project(tmp_path, tiny("qwen3"))
    grid = {"lora": [{"rank": 4}, {"rank": 2, "target_modules": ["up_proj"]}], "rollout.temperature": [0.9]}
    swept = lorafit.grpo(recipe, sweep=grid, output=tmp_path / "out", data={"eval_fraction": 0.3}, train={"steps": 2})
    settings = ["lora.rank=2", "lora.target_modules=[up_proj]", "rollout.temperature=0.9", "data.eval_fraction=0.3"]
    alone = train_here(world, recipe, tmp_path / "alone", "train.steps=2", *settings)
    assert_same_run(swept.points[1].output, alone)
    ours, theirs = ([row["completion"] for row in grpo.read_rollouts(run)] for run in (swept.points[1].output, alone))
    assert ours == theirs
    assert swept.best.metrics[-1]["eval_reward"] == max(point.metrics[-1]["eval_reward"] for point in swept.points)


def test_a_diverged_grpo_policy_never_reaches_the_shared_sampler(world, tiny, here, tmp_path, monkeypatch):
    sampled, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *arguments: sampled.append(sample(*arguments)) or sampled[-1])
    recipe = grpo.make_project(tmp_path, tiny("qwen3"))
    swept = lorafit.grpo(recipe, sweep={"optimizer.lr": [1e30, 2e-2]}, output=tmp_path / "out", train={"steps": 3})
    assert all(np.isfinite(each.logprobs).all() for groups in sampled for group in groups for each in group)
    assert "has diverged" in swept.points[0].error
    assert_same_run(swept.points[1].output, train_here(world, recipe, tmp_path / "alone", "train.steps=3"))


def test_dpo_points_of_different_beta_are_ranked_by_accuracy(world, recipe, here, tmp_path):
    rows = [{"prompt": f"{n}+1", "chosen": str(n + 1), "rejected": f"no {n}"} for n in range(16)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = sweep(recipe, "data.eval_fraction=0.3", "--sweep=dpo.beta=0.1,0.5", task="dpo")
    assert "with eval_accuracy" in output
    alone = train_here(world, recipe, tmp_path / "alone", "task=dpo", "data.eval_fraction=0.3", "dpo.beta=0.5")
    assert_same_run(tmp_path / "out/beta-0.5", alone)


def test_keys_that_change_the_data_get_their_own_rows(world, recipe, here, tmp_path):
    write_sums(tmp_path / "more.jsonl", 20, seed=2)
    grid = ["--sweep=data.train=train.jsonl,more.jsonl", "--sweep=data.max_length=48,96"]
    shown = sweep(recipe, *grid, "--dry-run").splitlines()
    assert [line.split()[-1] for line in shown[-5:]] == ["steps", "3", "3", "5", "5"]
    assert not (tmp_path / "out").exists()
    output = sweep(recipe, *grid)
    assert "Without held-out rows" in output and "The best point" not in output
    alone = train_here(world, recipe, tmp_path / "alone", "data.train=more.jsonl", "data.max_length=96")
    assert_same_run(tmp_path / "out/train-more.jsonl_max_length-96", alone)


def test_a_point_that_diverges_ends_neither_the_others_nor_their_results(world, recipe, here, tmp_path):
    output = sweep(recipe, "data.eval=eval.jsonl", "--sweep=optimizer.lr=1e30,3e-3", status=1)
    assert "1 of 2 points failed.\nlr-1e30: Step" in output and "The best point is lr-3e-3" in output
    assert statuses(tmp_path / "out") == {"lr-1e30": "failed", "lr-3e-3": "done"}
    assert_same_run(tmp_path / "out/lr-3e-3", train_here(world, recipe, tmp_path / "alone"))
    swept = lorafit.sft(recipe, sweep={"optimizer": {"lr": np.array([1e30, 3e-3])}}, output="out", resume=True)
    assert [(point.name, bool(point.error)) for point in swept.points] == [("lr-1e30", True), ("lr-3e-3", False)]
    with pytest.raises(lorafit.RunError, match="1 of 1 points failed"):
        lorafit.sft(recipe, sweep={"optimizer.lr": [1e30]}, output="other")


@pytest.mark.parametrize("steps", [3, 4], ids=["between points", "within a point"])
def test_a_stopped_sweep_resumes_with_other_values_but_not_other_keys(world, recipe, here, tmp_path, steps):
    here.stop_after = steps
    sweep(recipe, RATES, status=128 + signal.SIGTERM)
    assert statuses(tmp_path / "out") == {"lr-1e-3": "done", "lr-3e-3": "waiting" if steps == 3 else "unfinished"}
    here.stop_after = None
    assert "add --resume to continue its sweep" in sweep(recipe, RATES, status=2)
    assert "is a sweep of optimizer.lr" in sweep(recipe, RATES, "--sweep=lora.rank=2,4", "--resume", status=2)
    assert "holds a sweep" in sweep(recipe, "--resume", status=2)
    sweep(recipe, RATES, "--resume")
    assert here.steps == 6 - steps
    assert_same_run(tmp_path / "out/lr-3e-3", train_here(world, recipe, tmp_path / "alone"))
    assert "ranked as they are: lr-1e-3" in sweep(recipe, "--sweep=optimizer.lr=0.003,0.01", "--resume")
    assert here.steps == 3
    assert statuses(tmp_path / "out") == dict.fromkeys(["lr-1e-3", "lr-3e-3", "lr-0.01"], "done")


def test_a_worse_point_that_is_added_later_does_not_become_the_best(recipe, here, tmp_path):
    sweep(recipe, "data.eval=eval.jsonl", "--sweep=optimizer.lr=1e-2")
    output = sweep(recipe, "data.eval=eval.jsonl", "--sweep=optimizer.lr=1e-6", "--resume")
    assert json.loads((tmp_path / "out/sweep.json").read_text())["best"] == "lr-0.01"
    assert "The best point is lr-0.01" in output and f"lorafit chat {tmp_path}/out/lr-0.01" in output


def test_a_grid_of_too_many_points_is_refused_before_it_is_made(recipe):
    axes = [
        f"--sweep={key}={','.join(map(str, range(1, 101)))}"
        for key in ("lora.rank", "lora.alpha", "train.seed", "train.steps")
    ]
    assert "more than 1,000 points" in sweep(recipe, *axes, status=2)
    with pytest.raises(lorafit.InputError, match="more than 1,000 points"):
        lorafit.sft(recipe, sweep={"train.seed": range(10**12)})


def test_overwrite_removes_all_earlier_points_at_the_first_step_and_nothing_else(recipe, here, tmp_path):
    out = tmp_path / "out"
    sweep(recipe, "train.steps=1")
    assert "no sweep to resume" in sweep(recipe, RATES, "--resume", status=2)
    sweep(recipe, "--sweep=optimizer.lr=1e-3,3e-3,5e-3", "--overwrite")
    assert not (out / "adapter").exists()
    for name in ("notes.md", "lr-5e-3/notes.md", "lr-5e-3/adapter/notes.md"):
        (out / name).write_text("mine")
    assert "adapter/notes.md is in the run's way" in sweep(recipe, RATES, "--overwrite", status=2)
    (out / "lr-5e-3/adapter/notes.md").unlink()
    before = files(out)
    assert "would remove" in sweep(recipe, RATES, "lora.from_adapter=out/lr-5e-3/adapter", "--overwrite", status=2)
    (tmp_path / "bad.jsonl").write_text("{")
    assert "bad.jsonl" in sweep(recipe, RATES, "--data=bad.jsonl", "--overwrite", status=2)
    assert files(out) == before
    here.stop_after = 1
    sweep(recipe, RATES, "train.seed=1", "--overwrite", status=128 + signal.SIGTERM)
    assert {path.name for path in files(out / "lr-5e-3")} - {".lock", "lorafit-files.json"} == {"notes.md"}
    assert (out / "notes.md").read_text() == "mine"
    assert statuses(out) == {"lr-1e-3": "unfinished", "lr-3e-3": "waiting"}
    here.stop_after = None
    sweep(recipe, RATES, "train.seed=1", "--resume")
    assert here.steps == 5  # the earlier sweep's second point was not taken for this one's


def test_a_users_own_sweep_json_is_not_replaced(recipe, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sweep.json").write_text("{}")
    assert "sweep.json is in the run's way" in sweep(recipe, RATES, "--overwrite", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep=model.path=a,b"], "model.path: cannot be swept"),
        (["--sweep=parallel={tensor: 1},{tensor: 2}"], "parallel.tensor: cannot be swept"),
        (["--sweep=backend=megatron,fsdp2"], "backend: cannot be swept"),
        (["--sweep=train.cuda_graphs=true,false"], "train.cuda_graphs: cannot be swept"),
        (["--sweep=optimizer.lr=1e-4,0.0001"], "optimizer.lr=1e-4 would run twice"),
        (["--sweep=optimizer.lr=1e-4,", "3e-4"], "with no spaces"),
        (["--sweep=optimizer.lr=1e-4,fast"], "optimizer.lr: "),
        (["--sweep=optimizer.rl=1e-4,3e-4"], "optimizer.rl: unknown key"),
        (["--sweep=lora.target_modules=q_proj,nothing"], "nothing"),
        (["--sweep=lora.target_modules=[q_proj,v_proj]"], "one value or several"),
        (["--sweep=dpo.beta=0.1,0.2"], "dpo"),
        ([RATES, "--sweep=optimizer.lr=1"], "optimizer.lr: is swept twice"),
        ([RATES, "optimizer={lr: 1}"], "optimizer.lr: is both swept and set"),
        (["--sweep=data.train=a,b", "--data=train.jsonl"], "data.train: is both swept and set"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_is_written(recipe, tmp_path, words, message):
    assert message in sweep(recipe, *words, status=2)
    assert not (tmp_path / "out").exists()
