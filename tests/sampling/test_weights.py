"""What a sync sends, in what order, and where it comes from."""

from itertools import groupby

import pytest
import torch
from safetensors.torch import load_file

from lorafit.models.weights import StoredTensor
from lorafit.sampling.weights import WeightSource, broadcast_buckets
from tests.engines import plan_for
from tests.grpo import FAR, KL_LIMIT, make_project, open_policy, rollout_kl, sample


def sent(source, policy, extent):
    parts = source.parts(policy.rank.trainer, policy.state, extent)
    return [(name, tensor.cpu().clone()) for part in parts for name, tensor in part]


def test_buckets_are_bounded_and_lose_nothing(world, monkeypatch):
    monkeypatch.setattr("lorafit.sampling.weights.BUCKET_BYTES", 40)
    tensors = {name: torch.randn(size) for name, size in {"a": 3, "b": 6, "c": 2, "d": 30}.items()}
    tensors |= {"e": torch.randn(3, 5).bfloat16()[:, :3], "f": torch.tensor(7)}
    found = [bucket.cpu().tensors() for bucket in broadcast_buckets(world, [tensors.items(), []])]
    assert ["".join(bucket) for bucket in found] == ["ab", "c", "d", "ef"]
    assert all(torch.equal(view, tensors[name]) for bucket in found for name, view in bucket.items())


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_whole_model_goes_once_with_each_block_in_one_run(world, tiny, tmp_path, family):
    plan = plan_for(make_project(tmp_path, tiny(family)), tmp_path, "lora.target_modules=[q_proj, up_proj]")
    with open_policy(world, plan) as policy:
        policy.randomize()
        base, tensors = load_file(tiny(family) / "model.safetensors"), sent(WeightSource(plan, world), policy, "model")
    assert sorted(name for name, _ in tensors) == sorted(base)
    changed = {name.removesuffix(".weight") for name, tensor in tensors if not torch.equal(tensor, base[name])}
    assert changed == set(policy.adapter.spec.sites)
    runs = [block for block, _ in groupby(name.split(".")[:4] for name, _ in tensors)]
    assert len(runs) == len(set(map(tuple, runs)))


def test_an_adapter_with_other_targets_takes_the_last_one_out(world, recipe, tmp_path):
    with open_policy(world, plan_for(recipe, tmp_path, "data.max_length=400")) as policy:
        policy.randomize()
        groups = sample(policy)
        policy.adapter = policy.engine.adapter(rank=2, target_modules=["v_proj"])
        policy.randomize()
        assert rollout_kl(policy, groups) > FAR
        assert rollout_kl(policy, sample(policy)) < KL_LIMIT


def test_a_later_sync_reads_nothing_from_disk(world, recipe, tmp_path, monkeypatch):
    plan, read, original = plan_for(recipe, tmp_path, "lora.target_modules=[q_proj]"), [], StoredTensor.__getitem__
    with open_policy(world, plan) as policy:
        policy.randomize()
        source = WeightSource(plan, world)
        first = sent(source, policy, "model")
        monkeypatch.setattr(StoredTensor, "__getitem__", lambda self, at: read.append(self.name) or original(self, at))
        torch.testing.assert_close(dict(sent(source, policy, "model")), dict(first), rtol=0, atol=0)
    assert not read
