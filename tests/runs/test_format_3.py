"""What version 0.2 stored in format 3. The fixtures are its own, and are never to be written again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runs.test_formats import HERE, assert_as_recorded, continue_saved, run

RECORDED = json.loads((HERE / "format-3/recorded.json").read_text())  # of the same runs, unbroken


@pytest.fixture(autouse=True)
def fixtures(tmp_path, monkeypatch, world, here):
    if world.device.type != "cpu":
        pytest.skip("a GPU rounds, and draws samples, in its own way")
    for name in ("format-1-grpo/model", "format-2-tasks", "format-3"):
        shutil.copytree(HERE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "format-3")
    for file in [*Path().rglob("config.yaml"), *Path().rglob("checkpoint.json")]:
        file.write_text(file.read_text().replace("/FIXTURES", str(tmp_path)))


@pytest.mark.parametrize("task", ["kto", "grpo"])
def test_a_run_goes_on_as_the_unbroken_one_did(task):
    assert " is now " not in run(task, task, "--resume")
    assert_as_recorded(task, RECORDED[task])


def test_a_saved_adapter_goes_on_with_its_moments(world, tmp_path):
    assert continue_saved(world, tmp_path) == pytest.approx(RECORDED["saved"], rel=1e-6)
