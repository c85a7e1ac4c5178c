import json
import logging
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer, get_scheduler

from lorafit.config.load import load_config
from lorafit.config.schema import OptimizerConfig
from lorafit.data.sft import load_sft
from lorafit.errors import InputError, RunError
from lorafit.run import learning_rate
from lorafit.runs.events import Stepped
from tests.commands import adapter_of, checkpoints_of, curve, make_project, read_metrics, train_here, write_sums
from tests.reference import base_model, reference_logprobs
from tests.tokenizer import renderer_for

SETTINGS = ("lora.dropout=0.2", "train.epochs=2", "train.batch_size=4")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))


@pytest.fixture(scope="module")
def unbroken(world, recipe):
    return train_here(world, recipe, recipe.parent / "unbroken", *SETTINGS, "checkpoint.every=2")


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def stop_after(step):
    events = []
    return {"show": events.append, "told_to_stop": lambda: sum(isinstance(e, Stepped) for e in events) >= step}


def assert_same_run(run, expected):
    assert curve(run) == curve(expected)
    np.testing.assert_equal(adapter_of(run), adapter_of(expected))


@pytest.mark.parametrize("step", [2, 3], ids=["mid-epoch", "at an epoch's end"])
def test_a_resumed_run_equals_the_unbroken_one(world, recipe, unbroken, tmp_path, step):
    train_here(world, recipe, tmp_path, *SETTINGS, **stop_after(step))
    assert checkpoints_of(tmp_path) == [f"step-{step:06d}"]
    assert not (tmp_path / "adapter").exists()
    assert_same_run(train_here(world, recipe, tmp_path, *SETTINGS, resume=True), unbroken)


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "missing shard", "empty manifest"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(world, recipe, unbroken, finished, damage, caplog):
    last = finished / "checkpoints/step-000006"
    shard = last / "state-00001.safetensors"
    content = shard.read_bytes()
    {
        "flipped bit": lambda: shard.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]),
        "cut short": lambda: shard.write_bytes(content[:-100]),
        "missing shard": shard.unlink,
        "empty manifest": lambda: (last / "checkpoint.json").write_text(""),
    }[damage]()
    with (finished / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    assert_same_run(train_here(world, recipe, finished, *SETTINGS, resume=True), unbroken)
    assert "step-000006 is damaged" in caplog.text and "using step-000004" in caplog.text
    assert checkpoints_of(finished) == ["step-000002", "step-000004", "step-000006", "step-000006.damaged"]


def test_resume_does_not_start_over_when_every_checkpoint_is_damaged(world, recipe, unbroken, finished):
    for shard in finished.glob("checkpoints/*/*.safetensors"):
        shard.unlink()
    with pytest.raises(InputError, match="no whole checkpoint"):
        train_here(world, recipe, finished, *SETTINGS, resume=True)
    assert_same_run(finished, unbroken)


def test_resume_names_a_changed_model_rank_and_data_set(world, recipe, unbroken, finished, tmp_path):
    model = base_model(recipe.parent / "model")
    for parameter in model.parameters():
        parameter.data *= 1.01
    model.save_pretrained(shutil.copytree(recipe.parent / "model", tmp_path / "tuned"))
    write_sums(tmp_path / "other.jsonl", 12, seed=5)
    changes = ["lora.rank=8", f"model.path={tmp_path}/tuned", f"data.train={tmp_path}/other.jsonl"]
    with pytest.raises(InputError) as refusal:
        train_here(world, recipe, finished, *SETTINGS, *changes, resume=True)
    rank, weights, rows, _ = refusal.value.problems
    assert rank.startswith("lora.rank: was 4 and is now 8")
    assert weights.startswith("model.path: ") and "tuned" in weights
    assert rows.startswith("data.train: ") and "other.jsonl" in rows
    assert (finished / "config.yaml").read_text() == (unbroken / "config.yaml").read_text()


def test_a_run_on_documents_resumes_unless_one_has_changed(world, recipe, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for name, first in [("a.md", 10), ("b.txt", 50)]:
        (folder / name).write_text("".join(f"Line {number}.\n\n" for number in range(first, first + 30)))
    settings = [f"data.train={folder}", "data.max_length=32", "data.eval_fraction=0.2"]
    whole = train_here(world, recipe, tmp_path / "whole", *settings)
    assert len(read_metrics(whole)) > 3 and "eval_loss" in read_metrics(whole)[-1]
    stopped = train_here(world, recipe, tmp_path / "stopped", *settings, **stop_after(2))
    again = shutil.copytree(stopped, tmp_path / "again")
    assert_same_run(train_here(world, recipe, stopped, *settings, resume=True), whole)
    (folder / "b.txt").write_text((folder / "b.txt").read_text().replace("Line 60", "Line 06"))
    with pytest.raises(InputError, match=r"data\.train"):
        train_here(world, recipe, again, *settings, resume=True)


def test_a_finished_run_can_be_moved_and_extended(world, recipe, finished, tmp_path, caplog):
    moved = make_project(tmp_path, recipe.parent / "model")
    with caplog.at_level(logging.WARNING):
        train_here(world, moved, finished, *SETTINGS, "train.epochs=3", "train.batch_size=6", resume=True)
    assert [line["step"] for line in read_metrics(finished)] == list(range(1, 9))
    assert "train.batch_size: was 4 and is now 6" in caplog.text


def test_a_start_that_fails_leaves_the_old_run(world, recipe, unbroken, finished, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": \n')
    with pytest.raises(InputError, match=r"bad\.jsonl.*2"):
        train_here(world, recipe, finished, f"data.train={tmp_path}/bad.jsonl")
    assert_same_run(finished, unbroken)


def test_the_old_run_stays_until_step_1_has_succeeded(world, recipe, unbroken, finished):
    with pytest.raises(RunError, match="finite"):
        train_here(world, recipe, finished, "lora.alpha=1e38")
    assert_same_run(finished, unbroken)
    assert checkpoints_of(finished) == checkpoints_of(unbroken)
    assert (finished / "config.yaml").read_text() == (unbroken / "config.yaml").read_text()


def test_the_saved_config_gives_the_same_run_again(world, unbroken, tmp_path):
    assert_same_run(train_here(world, unbroken / "config.yaml", tmp_path), unbroken)


def test_an_epoch_takes_each_row_once_and_peft_gives_the_evaluated_loss(world, recipe, tmp_path):
    settings = ["train.batch_size=5", f"data.eval={recipe.parent}/eval.jsonl", "train.eval_every=2"]
    lines = read_metrics(train_here(world, recipe, tmp_path, *settings))
    config = load_config(recipe, settings)
    data = load_sft(config, renderer_for(config, AutoTokenizer.from_pretrained(tmp_path / "adapter")))
    assert sum(line["tokens"] for line in lines) == sum(map(len, data.train))
    assert ["eval_loss" in line for line in lines] == [False, True, True]
    model = PeftModel.from_pretrained(base_model(recipe.parent / "model"), tmp_path / "adapter", torch_device="cpu")
    examples = [type(row)(row.tokens.astype("int64"), row.is_target) for row in data.eval]
    with torch.no_grad():
        assert lines[-1]["eval_loss"] == pytest.approx(-reference_logprobs(model, examples).mean().item(), rel=1e-4)


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(world, recipe, tmp_path):
    # At this rate the model soon learns its 12 rows by heart, and the held-out loss turns up.
    settings = [f"data.eval={recipe.parent}/eval.jsonl", "train.eval_every=1", "train.steps=24", "optimizer.lr=3e-2"]
    settings += ["checkpoint.every=4", "checkpoint.keep=2"]
    train_here(world, recipe, tmp_path, *settings, **stop_after(18))
    train_here(world, recipe, tmp_path, *settings, resume=True)
    best = min(read_metrics(tmp_path), key=lambda line: line["eval_loss"])["step"]
    assert best < 18
    assert checkpoints_of(tmp_path) == [f"step-{best:06d}", "step-000020", "step-000024"]


def test_a_run_continues_an_adapter_and_its_config_runs_again(world, recipe, unbroken, tmp_path):
    settings = [f"lora.from_adapter={unbroken}/adapter", "train.steps=1"]
    bare = tmp_path / "bare.yaml"
    bare.write_text(json.dumps({"model": {"path": f"{recipe.parent}/model"}, "train": {"batch_size": 4}}))
    first = train_here(world, bare, tmp_path / "first", f"data.train={recipe.parent}/train.jsonl", *settings)
    assert read_metrics(first)[0]["loss"] < read_metrics(unbroken)[0]["loss"]
    assert_same_run(train_here(world, first / "config.yaml", tmp_path / "second"), first)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_schedule_is_that_of_transformers_after_a_warm_up_without_a_wasted_step(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    factor = get_scheduler(schedule, optimizer, num_warmup_steps=3, num_training_steps=100).lr_lambdas[0]
    rates = [learning_rate(OptimizerConfig(lr=0.5, schedule=schedule), step, 100) for step in range(1, 101)]
    assert rates == pytest.approx([0.5 / 3, 1 / 3, 0.5] + [0.5 * factor(taken) for taken in range(3, 100)])
