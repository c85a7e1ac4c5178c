"""Qwen3.5-MoE runs that lorafit 0.1.0 stopped on fsdp2. The fixtures are its own, and are never to be written again.

It gave no adapter to experts that a checkpoint stacks, and an A each to the gate and up of those stored one by one.
"""

import shutil
from pathlib import Path

import pytest

from lorafit.runs.checkpoint import find_checkpoint
from tests.adapters.test_families import assert_peft_gives
from tests.commands import curve, train_here
from tests.reference import make_trainer, random_batch

FIXTURES = Path(__file__).parent / "format-1-qwen3.5-moe"


@pytest.mark.parametrize("storage", ["stacked", "one-by-one"])
def test_it_resumes_with_its_stored_targets_and_exports_rightly(world, tmp_path, monkeypatch, storage):
    fixture = FIXTURES / storage
    run = shutil.copytree(fixture / "stopped", tmp_path / "run")
    monkeypatch.chdir(fixture)  # where its relative paths start
    train_here(world, fixture / "recipe.yaml", run, resume=True)
    assert curve(run) == pytest.approx(curve(fixture / "unbroken"), rel=1e-4)
    checkpoint = find_checkpoint(run)
    assert checkpoint.spec == find_checkpoint(fixture / "stopped").spec
    assert bool(checkpoint.spec.expert_rank) == (storage == "one-by-one")

    batch = random_batch(vocab=32)
    base = make_trainer(world, fixture / "model", backend="fsdp2").base
    adapter = base.add_adapter(checkpoint.spec, None)
    base.load_adapter(adapter, checkpoint.adapter())
    assert_peft_gives(run / "adapter", fixture / "model", base.logprobs(adapter, batch), batch)
