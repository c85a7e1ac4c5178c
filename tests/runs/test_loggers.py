"""The loggers, read back with their own libraries."""

import json

import pytest

from lorafit.config.schema import Config
from lorafit.runs import metrics


def log_an_interrupted_run(folder, name):
    """Three steps, then a resume from the first."""
    config = Config(output_dir=str(folder), model={"path": "m"}, data={"train": "d"}, train={"loggers": [name]})
    assert not list(metrics.logger_problems(config))
    for taken, losses in ((0, [9.0, 8.0, 7.0]), (1, [2.0, 1.0])):
        with metrics.open_loggers(config, taken) as log:
            for step, loss in enumerate(losses, taken + 1):
                log({"step": step, "loss": loss})


def test_tensorboard_shows_each_step_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log_an_interrupted_run(tmp_path, "tensorboard")
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(1, 9), (2, 2), (3, 1)]


def test_wandb_gets_every_line_under_one_run(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    log_an_interrupted_run(tmp_path, "wandb")
    wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert [row["loss"] for file in files for row in history(file)] == [9, 8, 7, 2, 1]


def history(file):
    """A log is a 7-byte header, then records that each have a checksum, a length and a type before them."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = file.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        record, rest = Record.FromString(rest[7:end]), rest[end:]
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_a_logger_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr(metrics, "find_spec", lambda name: None)
    config = Config(model={"path": "m"}, data={"train": "d"}, train={"loggers": ["wandb"]})
    assert list(metrics.logger_problems(config)) == ["train.loggers: wandb is not installed; run `pip install wandb`"]
