"""What a sync sends, in what order, and where it comes from."""

from itertools import groupby

import pytest
import torch
from safetensors.torch import load_file

from lorafit.backends.build import build_trainer
from lorafit.models.weights import StoredTensor
from lorafit.rollout import buckets
from lorafit.rollout.buckets import broadcast_buckets
from lorafit.rollout.weights import WeightSource
from tests.grpo import FAR, KL_LIMIT, make_project, open_policy, plan_for, rollout_kl, sample
from tests.reference import random_adapter


def trained(world, recipe, tmp_path, *settings):
    trainer = build_trainer(plan_for(recipe, tmp_path, *settings), world)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return trainer


def sent(source, trainer, extent):
    return [(name, tensor.cpu().clone()) for part in source.parts(trainer, extent) for name, tensor in part]


def test_buckets_are_bounded_and_lose_nothing(world, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 40)
    tensors = {name: torch.randn(size) for name, size in {"a": 3, "b": 6, "c": 2, "d": 30}.items()}
    tensors |= {"e": torch.randn(3, 5).bfloat16()[:, :3], "f": torch.tensor(7)}
    found = [bucket.cpu().tensors() for bucket in broadcast_buckets(world, [tensors.items(), []])]
    assert ["".join(bucket) for bucket in found] == ["ab", "c", "d", "ef"]
    assert all(torch.equal(view, tensors[name]) for bucket in found for name, view in bucket.items())


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_whole_model_goes_once_with_each_block_in_one_run(world, tiny, tmp_path, family):
    trainer = trained(world, make_project(tmp_path, tiny(family)), tmp_path, "lora.target_modules=[q_proj, up_proj]")
    base, tensors = (
        load_file(tiny(family) / "model.safetensors"),
        sent(WeightSource(trainer.plan, world), trainer, "model"),
    )
    assert sorted(name for name, _ in tensors) == sorted(base)
    changed = {name.removesuffix(".weight") for name, tensor in tensors if not torch.equal(tensor, base[name])}
    assert changed == set(trainer.spec.sites)
    runs = [block for block, _ in groupby(name.split(".")[:4] for name, _ in tensors)]
    assert len(runs) == len(set(map(tuple, runs)))


def test_an_adapter_with_other_targets_takes_the_last_one_out(world, recipe, tmp_path):
    with open_policy(world, plan_for(recipe, tmp_path, "data.max_length=400")) as policy:
        policy.trainer.load_adapter(random_adapter(policy.trainer.spec).items())
        groups = sample(policy)
        policy.trainer = trained(world, recipe, tmp_path, "data.max_length=400", "lora.target_modules=[v_proj]")
        assert rollout_kl(policy, groups) > FAR
        assert rollout_kl(policy, sample(policy)) < KL_LIMIT


def test_what_is_not_adapted_is_read_once(world, recipe, tmp_path, monkeypatch):
    trainer = trained(world, recipe, tmp_path, "lora.target_modules=[q_proj]")
    source, read, original = WeightSource(trainer.plan, world), [], StoredTensor.__getitem__
    first = sent(source, trainer, "model")
    monkeypatch.setattr(StoredTensor, "__getitem__", lambda self, at: read.append(self.name) or original(self, at))
    torch.testing.assert_close(dict(sent(source, trainer, "model")), dict(first), rtol=0, atol=0)
    assert all("q_proj" in name for name in read)
