"""Adapters take turns on one base, and merge into the weights that the ranks hold."""

import gc
import threading
import weakref
from pathlib import Path

import pytest
import torch

from lorafit.adapters.merge import merged_tensors
from lorafit.adapters.resolve import adapter_spec
from lorafit.config.engine import LoraConfig
from lorafit.errors import InputError
from lorafit.models.weights import base_tensors
from tests.reference import LR, make_trainer, mean_loss, random_adapter, random_batch, train

BATCHES = [random_batch(seed) for seed in range(3)]
# The base has room for all but the last, which is too wide for its spare columns.
KINDS = [
    {"rank": 4, "alpha": 8},
    {"rank": 2, "alpha": 8, "target_modules": ["v_proj", "down_proj"], "dora": True, "dropout": 0.2},
    {"rank": 40, "alpha": 8, "type": "fused", "target_modules": ["layers.1-2"]},
    {"rank": 72, "alpha": 8},
]


def add(trainer, lora, trained=True):
    spec = adapter_spec(LoraConfig(**lora), trainer.projections)
    adapter = trainer.add_adapter(spec, trainer.plan.settings.optimizer if trained else None)
    trainer.base.load_adapter(adapter, random_adapter(spec).items())
    return adapter


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_interleaved_adapters_train_as_each_does_alone(world, tiny, backend):
    shared = make_trainer(world, tiny("qwen3"), backend=backend)
    adapters, figures = [add(shared, lora) for lora in KINDS], [[] for _ in KINDS]
    base = shared.base.logprobs(None, BATCHES[0])
    for batch in BATCHES:
        for adapter in adapters:  # all the gradients wait together
            shared.base.forward_backward(adapter, batch, mean_loss)
        assert torch.equal(shared.base.logprobs(None, BATCHES[0]), base)
        for adapter, own in zip(adapters, figures, strict=True):
            result = shared.base.step(adapter, LR, clip=1.0)
            own += [result.loss, result.grad_norm]
    for lora, own in zip(KINDS, figures, strict=True):
        alone = make_trainer(world, tiny("qwen3"), backend=backend, lora=lora)
        alone.load_adapter(random_adapter(alone.spec).items())
        assert own == pytest.approx(train(alone, BATCHES), rel=1e-5)


def test_an_adapter_that_is_dropped_is_freed_at_once(world, tiny):
    trainer = make_trainer(world, tiny("qwen3"))
    adapter = add(trainer, KINDS[0])
    trainer.base.forward_backward(adapter, BATCHES[0], mean_loss)
    flat = weakref.ref(adapter.flat)
    gc.disable()
    del adapter
    gc.enable()
    assert flat() is None


def test_an_adapter_of_another_model_is_refused(world, tiny):
    foreign = make_trainer(world, tiny("llama2")).spec
    with pytest.raises(InputError, match=r"does not fit this model, at model\.layers\.0\.self_attn\.q_proj"):
        make_trainer(world, tiny("qwen3")).add_adapter(foreign, None)


def test_a_pass_writes_to_no_weight(world, tiny):
    trainer = make_trainer(world, tiny("qwen3"))
    trainer.forward_backward(BATCHES[0], mean_loss)
    for buffer in trainer.model.buffers():
        buffer.add_(0.01)  # the spare parts too, which a write would put right again
    before = [buffer.clone() for buffer in trainer.model.buffers()]
    trainer.forward_backward(BATCHES[1], mean_loss)
    assert all(map(torch.equal, trainer.model.buffers(), before))


def test_backward_runs_on_the_callers_thread_with_the_compilers_settings(world, tiny):
    trainer, seen = make_trainer(world, tiny("qwen3")), []

    def note(_):
        seen.append((torch._C._is_multithreading_enabled(), torch._dynamo.config.recompile_limit > 8))

    def loss(targets):
        targets.logprobs.register_hook(note)
        return mean_loss(targets)

    thread = threading.Thread(target=trainer.forward_backward, args=(BATCHES[0], loss))  # not the one that built it
    thread.start()
    thread.join()
    assert set(seen) == {(False, True)}


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_backward_stops_at_the_lowest_adapted_layer(world, tiny, backend, recompute):
    from torch.utils.flop_counter import FlopCounterMode

    def flops(targets, run):
        settings = {"lora": {"target_modules": targets}, "recompute": {"granularity": recompute}}
        trainer = make_trainer(world, tiny("llama2"), backend=backend, **settings)
        with FlopCounterMode(display=False) as counter:
            run(trainer)
        return counter.get_total_flops()

    def beyond_forward(targets):
        step = flops(targets, lambda trainer: trainer.forward_backward(BATCHES[0], mean_loss))
        return step - flops(targets, lambda trainer: trainer.logprobs(BATCHES[0]))

    assert beyond_forward(["layers.2.*"]) < 0.45 * beyond_forward(["layers.0.*"])  # one layer of three, and the head


def merges_as_export_does(world, folder, everything=False, **sections):
    """Bit for bit, but for the few values that a sum in another order moves over a rounding threshold."""
    trainer = make_trainer(world, folder, model={"dtype": "bfloat16"}, **sections)
    tensors = random_adapter(trainer.spec)
    trainer.load_adapter(tensors.items())
    with trainer.base_offloaded():
        found = {name: tensor for layer in trainer.merged_tensors(everything) for name, tensor in layer.items()}
    if not world.is_leader:
        assert not found
        return
    wanted = {
        f"{each.module}.weight" for each in trainer.projections if everything or each.module in trainer.spec.sites
    }
    assert set(found) == wanted
    as_trained = ((name, stored[:].bfloat16()) for name, stored in base_tensors(Path(folder)))
    for name, expected in merged_tensors(as_trained, trainer.spec, tensors):
        if name in wanted:
            assert (found[name].cpu() != expected.bfloat16()).float().mean() < 2e-3, name


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3", {"dora": True}), ("qwen3_moe", {"target_modules": ["k_proj", "up_proj"]})], ids=str
)
@pytest.mark.parametrize("everything", [False, True])
def test_the_held_base_merges_as_export_does(world, tiny, backend, family, lora, everything):
    merges_as_export_does(world, tiny(family), everything, backend=backend, lora=lora)
