"""lorafit as a library, with ranks of its own."""

import json
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import psutil
import pytest
from datasets import Dataset

import lorafit
from lorafit.api.objects import store_rows
from tests import grpo, preloaded
from tests.commands import Launched, curve, make_project, read_metrics, train_here, wait_until_gone

EXAMPLES = Path(__file__).parents[2] / "examples"
# It has no __main__ guard, and leaves a forked child behind.
CALLER = """
import os, sys, time
import lorafit

assert "torch" not in sys.modules
engine = lorafit.Engine({model!r}, nproc=1, max_length=32, max_rank=4)
adapter = engine.adapter(rank=4)
loss = adapter.forward_backward([lorafit.Datum([1, 2, 3])]).loss
if child := os.fork():
    print("loss", loss, "child", child, flush=True)
time.sleep(600)
"""


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_killing_a_caller_that_came_from_standard_input_leaves_no_rank(tiny, tmp_path):
    (tmp_path / "caller").write_text(CALLER.format(model=str(tiny("llama3"))))
    with (tmp_path / "caller").open() as script, Launched(command=[sys.executable, "-"], stdin=script) as caller:
        caller.wait_until(lambda: "child" in caller.output)
        child = psutil.Process(int(caller.output.split()[-1]))
        try:
            assert caller.rank(0)
            caller.descendants.remove(child)
            caller.note_descendants = lambda: None
            caller.process.kill()
            caller.finish(-signal.SIGKILL)
            assert child.is_running()
        finally:
            child.kill()


def test_sft_on_a_dataset_is_the_run_on_its_file(world, here, tiny, tmp_path):
    recipe = make_project(tmp_path, tiny("qwen3"))
    data = {"train": Dataset.from_list(rows_of(tmp_path / "train.jsonl")), "eval": rows_of(tmp_path / "eval.jsonl")}
    run = lorafit.sft(recipe, data=data, output=tmp_path / "run", lora={"target_modules": ("q_proj",)}, nproc=1)
    settings = [f"data.eval={tmp_path}/eval.jsonl", "lora.target_modules=[q_proj]"]
    expected = train_here(world, recipe, tmp_path / "file", *settings)
    assert curve(run.output) == pytest.approx(curve(expected), rel=1e-5)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(read_metrics(expected)[-1]["eval_loss"], rel=1e-5)
    assert (run.adapter / "adapter_model.safetensors").is_file()


def test_grpo_takes_a_closure_as_its_reward_and_its_saved_config_runs_again(world, tiny, tmp_path):
    recipe, test = grpo.make_project(tmp_path, tiny("qwen3")), str.isupper
    reward = [{"name": lambda completion: sum(map(test, completion)) / 8}]
    before = preloaded.children()
    run = lorafit.grpo(recipe, output=tmp_path / "run", grpo={"reward": reward}, train={"steps": 2}, nproc=1)
    assert preloaded.children() <= before
    assert all(row["reward"] == sum(map(test, row["completion"])) / 8 for row in grpo.read_rollouts(run.output))
    again = read_metrics(train_here(world, run.output / "config.yaml", tmp_path / "again"))
    assert [line["reward"] for line in again] == [line["reward"] for line in run.metrics]
    assert run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lora": {"rnak": 4}}, r"lora\.rnak.*rank"),
        ({"epochs": 2}, "epochs"),
        ({"nproc": 0}, "nproc: "),
        ({"data": [{"text": "a"}, {"text": object()}]}, r"data\.train: row 2 is not plain data"),
        ({"data": [{"text": "a"}, {"txet": "b"}], "dry_run": True}, "line 2"),
        ({"grpo": {"reward": lambda completion, rows=(n for n in ()): 0}}, "cannot be sent"),
    ],
)
def test_wrong_keywords_are_named_before_anything_starts(tiny, tmp_path, keywords, message):
    with pytest.raises(lorafit.InputError, match=message):
        lorafit.sft(make_project(tmp_path, tiny("qwen3")), output=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_paths_and_sources_are_not_taken_for_rows():
    sources = ["a.jsonl", {"path": "b.jsonl", "weight": 2}]
    assert store_rows({"train": sources, "max_length": 9}) == {"train": sources, "max_length": 9}
    assert rows_of(Path(store_rows([{"path": "x", "text": "é"}]))) == [{"path": "x", "text": "é"}]


def test_the_oldest_rows_make_room_but_recent_ones_stay(monkeypatch):
    oldest, given_again, recent = (Path(store_rows([{"text": text}])) for text in "abc")
    for path in (oldest, given_again):
        os.utime(path, (0, 0))
    store_rows([{"text": "b"}])
    assert oldest.exists()
    monkeypatch.setattr("lorafit.api.objects.LIMIT_BYTES", 0)
    store_rows([{"text": "d"}])
    assert [path.exists() for path in (oldest, given_again, recent)] == [False, True, True]


@pytest.mark.parametrize("name", ["sft_loop.py", "rl_loop.py"])
def test_each_example_is_short_and_learns(name, tiny, tmp_path, monkeypatch, capsys):
    make_project(tmp_path, tiny("qwen3"))
    monkeypatch.setattr(sys, "argv", [name, f"{tmp_path}/model", f"{tmp_path}/adapter"])
    before = preloaded.children()
    runpy.run_path(EXAMPLES / name)
    wait_until_gone(preloaded.children() - before)
    output = capsys.readouterr().out
    figures = [float(figure) for figure in re.findall(r"step \d+: \w+ ([\d.]+)", output)]
    first, last = sum(figures[:3]), sum(figures[-3:])
    assert last < 0.9 * first if name == "sft_loop.py" else last > 1.3 * first
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()
    assert len((EXAMPLES / name).read_text().splitlines()) < 60


def test_every_public_name_is_there_and_documented():
    assert all(getattr(lorafit, name).__doc__ for name in lorafit.__all__)
    assert Path(lorafit.__file__).with_name("py.typed").is_file()
