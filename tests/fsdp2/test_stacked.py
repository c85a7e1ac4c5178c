"""Stacked experts, and Gemma 4's shared keys, on two ranks. tests/adapters/test_families.py holds one rank to PEFT."""

import pytest

from tests.published import save_published
from tests.ranks import run_on_ranks
from tests.reference import TOLERANCE, make_trainer, random_adapter, random_batch, train

CASES = [("gemma4", 1), ("gemma4", 2), ("gemma4_edge", 1), ("gpt_oss", 1), ("qwen3_5_moe", 2)]


def figures(world, folder, tensor=1):
    sections = {"parallel": {"tensor": tensor}, "recompute": {"granularity": "full"}}
    trainer = make_trainer(world, folder, backend="fsdp2", **sections)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return train(trainer, [random_batch(0), random_batch(1)])


def test_sharded_and_split_they_train_as_on_one_rank(world, tmp_path):
    folders = {family: save_published(tmp_path / family, family) for family in dict(CASES)}
    checks = {
        f"{family}-{tensor}": (figures, {"folder": folders[family], "tensor": tensor}) for family, tensor in CASES
    }
    found = run_on_ranks(2, tmp_path / "ranks", checks)
    alone = {family: pytest.approx(figures(world, folder), rel=TOLERANCE) for family, folder in folders.items()}
    assert {case: found[case][0] for case in checks} == {
        f"{family}-{tensor}": alone[family] for family, tensor in CASES
    }
