"""What version 0.1 stored in format 2. The fixtures are its own, and are never to be written again."""

import json
import shutil
from pathlib import Path

import pytest

import lorafit
from lorafit.config.changes import flat_settings
from lorafit.engine.settings import engine_plan
from lorafit.runs import formats
from lorafit.runs.checkpoint import find_checkpoint
from tests.commands import invoke, read_metrics
from tests.engines import evaluate_on, open_engine

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "format-2-tasks/recorded.json").read_text())  # of the same runs, unbroken


@pytest.fixture(autouse=True)
def fixtures(tmp_path, monkeypatch, world, here):
    if world.device.type != "cpu":
        pytest.skip("a GPU rounds, and draws samples, in its own way")
    shutil.copytree(HERE / "format-1-grpo/model", tmp_path / "format-1-grpo/model")
    monkeypatch.chdir(shutil.copytree(HERE / "format-2-tasks", tmp_path / "runs"))
    # The fixtures' paths are relative, where a real run's are absolute.
    for file in [*Path().rglob("config.yaml"), *Path().rglob("checkpoint.json")]:
        text = file.read_text().replace("../format-1-grpo", f"{tmp_path}/format-1-grpo")
        for name in ("exported", "game.py", "sums.jsonl", "pairs.jsonl"):
            text = text.replace(name, f"{Path.cwd()}/{name}")
        file.write_text(text)


def run(*words):
    result = invoke(*words)
    assert result.exit_code == 0, result.output
    return result.output


def assert_as_recorded(folder, expected):
    found = [
        {name: line[name] for name in ("loss", "grad_norm", "eval_loss") if name in line}
        for line in read_metrics(folder)
    ]
    assert found == [pytest.approx(line, rel=1e-6, abs=1e-6) for line in expected]


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("by", ["its folder", "the same command"])
def test_a_run_goes_on_with_the_settings_and_the_split_that_it_began_with(task, by):
    output = run(task, *([task] if by == "its folder" else [f"{task}.yaml", "--output", task]), "--resume")
    assert_as_recorded(task, RECORDED[task])
    assert " is now " not in output
    assert find_checkpoint(Path(task)).manifest.format_version == formats.FORMAT_VERSION


def test_eval_scores_the_rows_that_the_run_held_out(world):
    comparison = evaluate_on(world, "sweep/seed-1")
    assert comparison.adapter.mean == pytest.approx(RECORDED["sweep"]["seed-1"][-1]["eval_loss"], rel=1e-6)


def test_a_sweep_goes_on_and_its_new_points_are_trained_as_its_old_ones_were():
    run("sft", "sft.yaml", "--sweep=train.seed=2,3", "--output=sweep", "--resume")
    for name, expected in RECORDED["sweep"].items():
        assert_as_recorded(f"sweep/{name}", expected)
    old, new = (find_checkpoint(Path("sweep", name)).manifest for name in ("seed-1", "seed-3"))
    assert (new.step, new.fingerprints) == (old.step, old.fingerprints)
    assert {point["name"] for point in json.loads(Path("sweep/sweep.json").read_text())["points"]} == {
        "seed-1",
        "seed-2",
        "seed-3",
    }


def continue_saved(world, tmp_path):
    plan = engine_plan({"path": "../format-1-grpo/model", "dtype": "float32"}, 1, 64, {"rank": 4}, True, tmp_path, {})
    with open_engine(world, plan) as engine:
        adapter, figures = engine.load("saved"), []
        for _ in range(2):
            adapter.forward_backward([lorafit.Datum(list(range(4, 30)))])
            result = adapter.step(1e-2)
            figures += [result.loss, result.grad_norm]
    return figures


def test_a_saved_adapter_goes_on_with_its_moments(world, tmp_path):
    assert continue_saved(world, tmp_path) == pytest.approx(RECORDED["saved"], rel=1e-6)


def test_a_key_that_a_later_release_removes_does_not_damage_a_checkpoint(monkeypatch):
    file = Path("sft/checkpoints/step-000001/checkpoint.json")
    stored = json.loads(file.read_text())
    stored["config"]["train"]["gone"] = 1
    file.write_text(json.dumps(stored))
    with pytest.raises(lorafit.InputError, match=r"train\.gone is unknown to this lorafit"):
        _ = find_checkpoint(Path("sft")).config
    monkeypatch.setattr(formats, "REMOVED_KEYS", (*formats.REMOVED_KEYS, "train.gone"))
    assert flat_settings(find_checkpoint(Path("sft")).config.as_recipe())["train.batch_size"] == 32


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_a_stopped_run_is_evaluated_by_its_own_metric(world, task):
    comparison = evaluate_on(world, task, data={"dpo": "pairs.jsonl", "grpo": "sums.jsonl"}[task])
    assert comparison.metric == {"dpo": "loss", "grpo": "reward"}[task] and comparison.examples > 0
