"""`rollout.offload_base`: one exact copy of the base on the host, made once and shared."""

import gc
import re
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from lorafit.adapters.init import starting_adapter
from lorafit.adapters.resolve import adapter_spec
from lorafit.backends import host_copy
from lorafit.config.engine import EngineSettings, LoraConfig
from lorafit.errors import RunError
from lorafit.plan.planner import make_plan
from lorafit.plan.weights import host_copy_bytes
from tests.ranks import run_on_ranks
from tests.reference import make_trainer, random_adapter, random_batch, train

BATCHES = [random_batch(seed) for seed in range(2)]
# With the share of a rank's bytes that it has in common with the other.
LAYOUTS = {
    "data": ("qwen3", {}, (0.99, 1)),
    "context": ("qwen3", {"parallel": {"context": 2}}, (0.99, 1)),
    "expert": ("qwen3_moe", {"parallel": {"expert": 2}}, (0.3, 0.6)),
    "tensor": ("qwen3", {"parallel": {"tensor": 2}}, (0, 0)),
    "pipeline": ("qwen3", {"parallel": {"pipeline": 2}}, (0, 0)),
    "two machines": ("qwen3", {"apart": True}, (0, 0)),
    "fsdp2": ("qwen3", {"backend": "fsdp2", "model": {"quantize": "nf4"}}, (0, 0)),
}


def mapped_copies():
    """The bytes of each file that this process maps, by its inode."""
    lines = re.findall(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*lorafit-base", Path("/proc/self/maps").read_text(), re.M)
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in lines}


def held_bytes(trainer):
    tensors = (getattr(x, "_local_tensor", x) for x in (*trainer.model.parameters(), *trainer.model.buffers()))
    return sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors})


def started(world, folder, **sections):
    trainer = make_trainer(world, folder, **sections)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return trainer


def copies_after_training(world, folder, apart=False, **sections):
    """Checks that offloading around each step changes no bit and frees the base. Returns the host's copies."""
    expected, trainer = train(started(world, folder, **sections), BATCHES), started(world, folder, **sections)
    gc.collect()
    size, before = held_bytes(trainer), mapped_copies()
    found, held, copies = [], [], []
    with patch.object(host_copy, "_machine", return_value=world.rank) if apart else nullcontext():
        for batch in BATCHES:
            with trainer.base_offloaded():
                held.append(held_bytes(trainer))
                list(trainer.merged_tensors())
                held.append(held_bytes(trainer))
                copies.append({inode: size for inode, size in mapped_copies().items() if inode not in before})
            found += train(trainer, [batch])
    del trainer
    gc.collect()
    assert found == expected
    assert not any(held), held
    assert copies[0] == copies[1]
    assert 0 <= sum(copies[0].values()) - size < 4096 * len(copies[0]), (copies, size)  # whole pages are mapped
    assert mapped_copies() == before
    return copies[0]


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_the_copy_is_exact_and_made_once(world, tiny, backend):
    assert copies_after_training(world, tiny("deepseek_v3"), backend=backend)


@pytest.mark.parametrize("name", LAYOUTS)
def test_ranks_share_what_they_hold_alike_and_nothing_else(tiny, tmp_path, name):
    family, sections, (least, most) = LAYOUTS[name]
    check = copies_after_training, {"folder": tiny(family)} | sections
    first, second = run_on_ranks(2, tmp_path, {name: check})[name]
    assert least <= sum(size for inode, size in first.items() if inode in second) / sum(first.values()) <= most
    if "apart" not in sections:  # the plan counts what the two have mapped between them
        model = {"path": str(tiny(family))} | sections.get("model", {})
        plan = make_plan(EngineSettings.model_validate(sections | {"model": model}), 2)
        stages, mapped = plan.layout.pipeline, first | second
        planned = sum(host_copy_bytes(plan, plan.shape, stage, 2 // stages) for stage in range(stages))
        assert planned == pytest.approx(sum(mapped.values()), abs=4096 * len(mapped))


def test_meanwhile_an_adapter_can_read_the_base_but_not_run(world, tiny):
    trainer = started(world, tiny("qwen3"))
    spec = adapter_spec(LoraConfig(dora=True), trainer.projections)
    adapter = trainer.add_adapter(spec, None)
    with trainer.base_offloaded():
        trainer.base.load_adapter(
            adapter, starting_adapter(LoraConfig(dora=True), spec, 0, None)
        )  # which takes its norms
        assert held_bytes(trainer) == 0
        with pytest.raises(RunError, match="The base is on the host"):
            trainer.logprobs(BATCHES[0])
    torch.testing.assert_close(trainer.base.logprobs(adapter, BATCHES[0]), trainer.base.logprobs(None, BATCHES[0]))
