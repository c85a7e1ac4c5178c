import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

from lorafit.errors import InputError, RunError
from lorafit.models.prompting import Prompting
from lorafit.runs import checkpoint, export
from lorafit.runs.checkpoint import Checkpoint, find_checkpoint, write_checkpoint
from tests.commands import checkpoints_of, curve, train_here

# Written by lorafit 0.1.0 and never to be written again: a run stopped after step 2 of 4, and the same run unbroken.
FORMAT_1 = Path(__file__).parent / "format-1"
FORMAT_2 = Path(__file__).parent / "format-2"  # the same stopped run; never to be written again either


@pytest.fixture
def saved():
    return find_checkpoint(FORMAT_1 / "stopped")


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=lambda path: path.name)
def test_a_checkpoint_of_each_format_still_resumes(world, tmp_path, fixture):
    run = shutil.copytree(fixture / "stopped", tmp_path / "run")
    train_here(world, FORMAT_1 / "recipe.yaml", run, resume=True)
    assert len(curve(run)) == 20 and curve(run) == pytest.approx(curve(FORMAT_1 / "unbroken"), rel=1e-4)


def test_a_newer_format_is_refused_and_not_taken_for_damage(saved, tmp_path):
    for name in ("step-000002", "step-000003"):
        shutil.copytree(saved.path, tmp_path / name)
    (tmp_path / "step-000003/checkpoint.json").write_text(json.dumps({"format_version": checkpoint.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="needs a newer lorafit"):
        find_checkpoint(tmp_path)


def test_shards_are_written_as_the_state_streams_and_read_back_in_order(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 1024)
    state, on_disk = list(saved.state()), []

    def stream():
        for item in state:
            on_disk.append(len(list(tmp_path.glob("*/*.safetensors"))))
            yield item

    write_checkpoint(tmp_path / "step-000002", saved.manifest, stream())
    written = Checkpoint.open(tmp_path / "step-000002").verify()
    assert on_disk[-1] >= len(written.manifest.files) - 2 > 2
    assert [name for name, _ in written.state()] == [name for name, _ in state]
    torch.testing.assert_close(dict(written.state()), dict(state), rtol=0, atol=0)


def test_a_full_disk_costs_no_checkpoint_even_when_only_one_is_kept(world, tmp_path, monkeypatch):
    run = shutil.copytree(FORMAT_1 / "stopped", tmp_path / "run")
    write_bytes = Path.write_bytes

    def until_full(path, content):
        if not path.is_relative_to(run):
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", until_full)
    with pytest.raises(RunError, match="step-000004 could not be written: No space"):
        train_here(world, FORMAT_1 / "recipe.yaml", run, "checkpoint.keep=1", resume=True)
    assert checkpoints_of(run) == ["step-000002"] and find_checkpoint(run).step == 2


def test_an_export_that_reads_back_differently_is_not_kept(saved, tmp_path, monkeypatch):
    write_adapter = export.write_adapter

    def write_rounded(folder, spec, tensors, **options):
        write_adapter(folder, spec, [(name, tensor.bfloat16()) for name, tensor in tensors], **options)

    monkeypatch.chdir(FORMAT_1)  # where the checkpoint's model is
    monkeypatch.setattr(export, "write_adapter", write_rounded)
    with pytest.raises(RunError, match=r"differs from the trained one in model\.layers\.0"):
        export.export_adapter(tmp_path / "adapter", saved.config, saved.spec, saved.adapter(), Prompting())
    assert not list(tmp_path.iterdir())
