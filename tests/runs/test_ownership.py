"""A run removes and replaces only what it wrote, and only once it has something to put there."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lorafit.api.planning import checked_plan
from lorafit.config.load import load_draft
from lorafit.errors import InputError, RunError
from lorafit.runs.checkpoint import Checkpoint, find_checkpoint, write_checkpoint
from lorafit.runs.folder import RunFolder
from lorafit.runs.ownership import RECORD, Ownership
from lorafit.runs.score import Result
from lorafit.runs.writer import RunWriter
from tests.commands import checkpoints_of, invoke, read_metrics

FORMAT_1 = Path(__file__).parent / "format-1"
RECIPE = FORMAT_1 / "recipe.yaml"
STATE = [("weight", torch.ones(1))]


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def users_files(folder):
    return sorted(name for name, content in contents(folder).items() if content == b"mine")


def open_writer(folder, *overrides, step=0):
    config, plan = checked_plan(load_draft(RECIPE, overrides, {"output_dir": str(folder)}), 1)
    return RunWriter(config, plan, {}, Checkpoint(folder, manifest_of(step)) if step else None)


def manifest_of(step):
    return find_checkpoint(FORMAT_1 / "stopped").manifest.model_copy(update={"step": step})


def write_run(folder, steps, *overrides, step=0):
    """Every kind of file that a run writes, without training."""
    writer = open_writer(folder, *overrides, step=step)
    for number in range(step + 1, steps + 1):
        writer.write_rollouts(number, [{"reward": 1.0}])
        writer.write_metrics({"step": number, "loss": 1.0})
        writer.save(lambda path, manifest: write_checkpoint(path, manifest, STATE), manifest_of(number))
    writer.deliver(lambda path: shutil.copytree(FORMAT_1 / "unbroken", path), Result(step=steps, last_step=steps))
    writer.close()
    return folder


def refusal(folder, *words):
    result = invoke("sft", RECIPE, "--output", folder, "--dry-run", *words)
    return result.stderr if result.exit_code else None


@pytest.fixture(params=["recorded", "version 0.1"])
def run(request, tmp_path):
    if request.param == "recorded":
        return shutil.copytree(write_run(tmp_path / "before a move", 3), tmp_path / "run")
    run = shutil.copytree(FORMAT_1 / "stopped", tmp_path / "run")
    for name in ("adapter/adapter_config.json", "adapter/tokenizer.json", "rollouts/step-000002.jsonl"):
        put(run, name)
        (run / name).write_text('{"step": 2}')
    return run


@pytest.mark.parametrize(
    "name",
    ["config.yaml", "plan.json", "metrics.jsonl", "adapter", "adapter/adapter_config.json", "checkpoints",
     "checkpoints/step-500/model.pt"],
)  # fmt: skip
def test_a_file_of_the_users_where_the_run_would_write_is_refused_by_name(tmp_path, name):
    put(tmp_path, name)
    assert f"{tmp_path / name} is in the run's way" in refusal(tmp_path, "--overwrite")
    assert "no run to resume" in refusal(tmp_path, "--resume")


def test_overwrite_removes_the_earlier_run_and_nothing_else(run):
    mine = [".notes.partial/a", "checkpoints/best/model.pt", "checkpoints/train.jsonl", "lr=1e-4/plan.json"]
    mine += ["rollouts/prompts.jsonl", "tensorboard/other/events", "wandb/run-20260101_000000-abc/files/log"]
    put(run, *mine)
    assert invoke("report", run).exit_code == 0 and refusal(run, "--overwrite") is None
    writer = open_writer(run)
    writer.write_metrics({"step": 1})
    assert users_files(run) == mine
    assert contents(run).keys() - set(mine) == {"config.yaml", "plan.json", "metrics.jsonl", RECORD}
    assert read_metrics(run) == [{"step": 1}]


def test_a_page_that_is_not_a_report_is_neither_replaced_nor_removed(run):
    put(run, "report.html")
    assert "not a lorafit report" in invoke("report", run).stderr
    assert users_files(write_run(run, 1)) == ["report.html"]


@pytest.mark.parametrize("name", ["adapter/notes.md", "checkpoints/step-000002/notes.md"])
def test_a_file_put_inside_a_result_stops_its_removal(run, name):
    put(run, name)
    before = contents(run)
    assert name in refusal(run, "--overwrite")
    with pytest.raises(RunError, match=name):
        write_run(run, 1)
    assert contents(run) == before


def test_an_adapter_that_was_moved_away_and_linked_is_not_followed(run, tmp_path):
    (run / "adapter").symlink_to((run / "adapter").rename(tmp_path / "served"))
    assert "adapter is in the run's way" in refusal(run, "--overwrite")


@pytest.mark.parametrize(
    ("key", "value"),
    [("lora.from_adapter", "adapter"), ("model.path", "adapter"), ("model.chat_template", "adapter/*.json*"),
     ("data.train", "rollouts"), ("data.eval", "rollouts/*.jsonl"), ("data.train", "rollouts/step-000002.jsonl")],
)  # fmt: skip
def test_overwrite_does_not_remove_what_the_new_run_reads(run, key, value):
    config = load_draft(RECIPE, [f"{key}={run / value}"]).config
    [problem] = RunFolder(run).problems(config, resume=False, overwrite=True)
    assert problem.startswith(f"{key}: --overwrite would remove")


def test_old_checkpoints_go_unless_they_hold_a_users_file_or_were_copied_in(tmp_path):
    write_run(tmp_path, 3)
    put(tmp_path, "checkpoints/step-000001/notes.md")
    shutil.copytree(tmp_path / "checkpoints/step-000003", tmp_path / "checkpoints/step-000004")
    assert refusal(tmp_path, "--resume") is None
    write_run(tmp_path, 6, "checkpoint.keep=1", step=4)
    assert checkpoints_of(tmp_path) == ["step-000001", "step-000004", "step-000006"]
    put(tmp_path, "checkpoints/step-000002/checkpoint.json")  # a name that was once the run's
    assert Ownership(tmp_path).foreign(tmp_path / "checkpoints/step-000002")


def test_a_resume_drops_later_rollouts_and_sets_later_checkpoints_aside(tmp_path):
    write_run(write_run(tmp_path, 3), 3, step=2)
    open_writer(tmp_path, step=1).write_metrics({"step": 2})
    assert [path.name for path in (tmp_path / "rollouts").iterdir()] == ["step-000001.jsonl"]
    assert checkpoints_of(tmp_path)[1:] == ["step-000002.damaged", "step-000003.damaged", "step-000003.damaged.damaged"]
    assert checkpoints_of(write_run(tmp_path, 1)) == ["step-000001"]


def test_the_list_of_files_does_not_grow_with_the_rollouts(tmp_path):
    writer, sizes = open_writer(tmp_path), set()
    for step in range(10, 40):
        writer.write_rollouts(step, [{"reward": 1.0}])
        sizes.add((tmp_path / RECORD).stat().st_size)
    put(tmp_path, "rollouts/step-000040.jsonl")
    assert len(sizes) == 1 and Ownership(tmp_path).foreign(tmp_path) == [
        tmp_path / RECORD,
        tmp_path / "rollouts/step-000040.jsonl",
    ]


def test_overwrite_takes_its_own_tensorboard_and_wandb_logs(tmp_path, monkeypatch):
    wandb, run = pytest.importorskip("wandb"), tmp_path / "run"
    pytest.importorskip("tensorboard")
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    put(run, "tensorboard/events.out.tfevents.1", "wandb/run-1-abc/log")
    ids = [(write_run(run, 1, "train.loggers=[tensorboard, wandb]") / "wandb/run-id").read_text() for _ in range(2)]
    wandb.teardown()
    assert [path.name.rpartition("-")[2] for path in run.glob("wandb/offline-run-*")] == ids[1:] != ids[:1]
    assert len(users_files(run)) == len(list(run.glob("tensorboard/*"))) == 2


@pytest.mark.parametrize("text", ["{", json.dumps({"paths": ["../data.jsonl"], "trees": []})])
def test_a_record_that_is_damaged_or_leads_outside_is_not_acted_on(tmp_path, text):
    (tmp_path / RECORD).write_text(text)
    with pytest.raises(InputError, match=RECORD):
        Ownership(tmp_path)
