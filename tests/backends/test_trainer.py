"""The Trainer's verbs and its guard, on one rank."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafit.backends.flat import ROW
from lorafit.backends.megatron.linear import ParallelLinear
from lorafit.backends.megatron.model import let_gradients_reach_adapters
from lorafit.data.datum import Datum
from lorafit.errors import InputError, RunError
from lorafit.plan.activations import offloaded_bytes
from tests.models import save_tiny_model
from tests.reference import (
    LR,
    TOLERANCE,
    base_model,
    make_trainer,
    mean_loss,
    random_adapter,
    random_batch,
    reference_logprobs,
    train,
)

FULL = {"granularity": "full", "method": "uniform", "num_layers": 1}
BATCHES = [random_batch(seed) for seed in range(3)]


@pytest.fixture
def started(world, tiny):
    def start(family="qwen3", **sections):
        trainer = make_trainer(world, tiny(family), **sections)
        trainer.load_adapter(random_adapter(trainer.spec).items())
        return trainer

    return start


def edited(source, target, edit):
    shutil.copytree(source, target)
    tensors = {name: tensor.clone() for name, tensor in load_file(target / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


def test_the_guard_catches_recompute_that_starves_the_adapters(started):
    trainer = started(recompute=FULL)
    trainer.model.embedding._forward_hooks.clear()
    before = trainer.snapshot()
    trainer.forward_backward(BATCHES[0], mean_loss)
    with pytest.raises(RunError, match=r"did not reach model\.layers\.0\.self_attn\.q_proj"):
        trainer.step(LR)
    assert torch.equal(trainer.snapshot(), before)


def test_preparing_for_recompute_twice_changes_nothing(started):
    twice = started(recompute=FULL)
    let_gradients_reach_adapters(twice.model.embedding)
    assert len(twice.model.embedding._forward_hooks) == 1
    assert train(twice, BATCHES) == pytest.approx(train(started(), BATCHES), rel=1e-6)


def test_a_zero_gradient_does_not_trip_the_guard(world, tiny):
    trainer = make_trainer(world, tiny("qwen3"))
    trainer.forward_backward(BATCHES[0], lambda targets: (0 * targets.logprobs.sum(), {}))
    assert trainer.step(LR).grad_norm == 0


def test_a_loss_that_is_not_finite_names_the_layer(world, tiny, tmp_path):
    spoil = lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0].fill_(torch.nan)  # noqa: E731
    trainer = make_trainer(world, edited(tiny("qwen3"), tmp_path / "model", spoil))
    before = trainer.snapshot()
    trainer.forward_backward(BATCHES[0], mean_loss)
    with pytest.raises(RunError, match=r"loss is nan.*model\.layers\.1\.mlp"):
        trainer.step(LR)
    assert torch.equal(trainer.snapshot(), before)


def test_a_gradient_that_is_not_finite_names_the_layer(started):
    trainer = started()
    trainer.forward_backward(BATCHES[0], mean_loss)
    flat = trainer.adapter.flat
    flat.local(flat.gradients, "model.layers.1.mlp.down_proj.lora_B.weight")[0, 0] = torch.inf
    with pytest.raises(RunError, match=r"not finite in model\.layers\.1\.mlp\.down_proj\.lora_B"):
        trainer.step(LR)


def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches(world, tiny):
    batch = [Datum(e.tokens, np.ones(len(e), bool)) for e in random_batch(lengths=[4, 301])]
    loss, _ = train(make_trainer(world, tiny("qwen3"), data={"packing": False}), [batch])
    assert loss == pytest.approx(-reference_logprobs(base_model(tiny("qwen3")), batch).mean().item(), rel=TOLERANCE)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize(
    "recompute", [FULL, {"granularity": "selective", "modules": ["mlp", "moe"]}], ids=["full", "mlp"]
)
def test_recompute_draws_the_same_dropout(started, family, recompute):
    kept = train(started(family, lora={"dropout": 0.3}), BATCHES)
    assert train(started(family, lora={"dropout": 0.3}, recompute=recompute), BATCHES) == pytest.approx(kept, rel=1e-5)
    assert train(started(family), BATCHES) != pytest.approx(kept, rel=1e-3)


def test_examples_in_a_pack_do_not_see_each_other(started):
    trainer = started(train={"micro_batch_tokens": 256})
    alone = torch.cat([trainer.logprobs([example]) for example in BATCHES[0]])
    torch.testing.assert_close(trainer.logprobs(BATCHES[0]), alone, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dora", [False, True])
def test_logprobs_without_the_adapter_and_with_a_snapshot(started, tiny, dora):
    trainer, batch = started(lora={"dora": dora}), BATCHES[0]
    first, snapshot = trainer.logprobs(batch), trainer.snapshot()
    train(trainer, BATCHES)
    trained = trainer.logprobs(batch)
    base = reference_logprobs(base_model(tiny("qwen3")), batch, temperature=0.7).detach()
    torch.testing.assert_close(trainer.logprobs(batch, adapter=False, temperature=0.7), base, rtol=0, atol=TOLERANCE)
    assert torch.equal(trainer.logprobs(batch, adapter=snapshot), first)
    assert torch.equal(trainer.logprobs(batch), trained)
    assert not torch.allclose(trained, first)


def test_state_continues_a_run_with_dropout(started, world, tiny):
    unbroken = started(lora={"dropout": 0.3})
    train(unbroken, BATCHES[:2])
    state, expected = list(unbroken.state()), train(unbroken, BATCHES)
    resumed = make_trainer(world, tiny("qwen3"), lora={"dropout": 0.3})
    resumed.load_state(state, steps=2)
    assert train(resumed, BATCHES) == pytest.approx(expected, rel=1e-6)


def test_rehearsing_changes_nothing(started):
    trainer = started()
    trainer.probe_memory(20)
    assert train(trainer, BATCHES) == pytest.approx(train(started(), BATCHES), rel=1e-6)


def test_offload_moves_each_layer_input_out_and_back(started):
    trainer = started(recompute=FULL | {"offload": True})
    assert train(trainer, BATCHES) == pytest.approx(train(started(), BATCHES), rel=1e-6)
    tokens, shape = sum(len(example) for batch in BATCHES for example in batch), trainer.plan.shape
    inputs = shape.layers + 1  # the last is the final norm's
    assert trainer.offload.bytes_out == trainer.offload.bytes_in == inputs * tokens * shape.hidden * 4


@pytest.mark.parametrize(
    "more", [{}, {"num_layers": 2}, {"method": "block", "num_layers": 1}, {"tile_tokens": 16}], ids=str
)
def test_offload_takes_the_host_memory_that_the_plan_counts(started, monkeypatch, more):
    for module in ("backends", "plan"):
        monkeypatch.setattr(f"lorafit.{module}.activations.HOST_BLOCK", 5000)
    trainer, batches = started(recompute=FULL | {"offload": True} | more), [*BATCHES, random_batch(lengths=[48, 48])]
    assert train(trainer, batches) == pytest.approx(train(started(), batches), rel=1e-5)
    assert trainer.offload.host_bytes == offloaded_bytes(trainer.plan, 0)


def test_only_adapters_have_gradients(started):
    trainer = started("deepseek_v3")
    assert not any(parameter.requires_grad for parameter in trainer.model.parameters())
    trained = sum(np.prod(shape) for shape in trainer.spec.shapes().values())
    assert len(trainer.adapter.flat.gradients) == trained + -trained % ROW


def test_nf4_layers_take_under_30_percent_of_bf16(started):
    pytest.importorskip("bitsandbytes")
    linears = [
        module for module in started(model={"quantize": "nf4"}).model.modules() if isinstance(module, ParallelLinear)
    ]
    stored = sum(buffer.nbytes for linear in linears for buffer in linear.base.buffers())
    assert stored < 0.3 * sum(2 * linear.base.dense().numel() for linear in linears)


def test_overrides_reach_megatron_or_are_refused_by_name(started):
    assert started(megatron={"overrides": {"deterministic_mode": True}}).model.config.deterministic_mode
    with pytest.raises(InputError) as refusal:
        started(megatron={"overrides": {"deterministic_mod": True, "hidden_size": 8, "fp8_margin": 1}})
    unknown, ours, unused = refusal.value.problems
    assert "Did you mean deterministic_mode" in unknown
    assert "overrides.hidden_size" in ours
    assert "overrides.fp8_margin" in unused


def test_a_missing_weight_is_refused_by_name(world, tiny, tmp_path):
    folder = edited(tiny("qwen3"), tmp_path / "model", lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(InputError, match=r"lacks model\.norm\.weight"):
        make_trainer(world, folder)


def test_multi_token_prediction_weights_are_skipped_with_a_notice(world, tiny, tmp_path, caplog):
    extra = {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    make_trainer(world, edited(tiny("deepseek_v3"), tmp_path / "model", lambda tensors: tensors.update(extra)))
    assert "multi-token prediction" in caplog.text


def test_compiled_parts_have_no_break_and_do_not_multiply_with_depth_or_packs(world, tmp_path):
    from torch._dynamo.utils import counters

    def graphs_after(layers, batches):
        folder, figures = save_tiny_model(tmp_path / str(layers), "qwen3", num_hidden_layers=layers), []
        for compile in (True, False):
            trainer = make_trainer(world, folder, train={"compile": compile})
            trainer.load_adapter(random_adapter(trainer.spec).items())
            figures.append(train(trainer, batches))
        assert figures[0] == pytest.approx(figures[1], rel=TOLERANCE)
        return counters["stats"]["unique_graphs"]

    torch.compiler.reset()
    counters.clear()
    assert graphs_after(1, [random_batch(lengths=[9, 14, 18])]) == 4  # norm, attention, MLP, softmax
    assert graphs_after(5, [*BATCHES, random_batch(lengths=[48])]) == 4
    assert not counters["graph_break"]
