"""On one rank, the fsdp2 backend trains as transformers and PEFT do."""

import pytest
import torch

from lorafit.errors import InputError
from tests.commands import curve, make_project, train_here
from tests.fsdp2.families import ADAPTERS, OTHERS, PACKED, UNPACKED, check, save_family
from tests.reference import make_trainer, mean_loss, random_adapter, random_batch

RECOMPUTE = {
    "full": {"granularity": "full"},
    "block": {"granularity": "full", "method": "block", "num_layers": 1},
    "offload": {"granularity": "full", "offload": True},
    **{
        module: {"granularity": "selective", "modules": [module]}
        for module in ("core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts")
    },
}


@pytest.mark.parametrize("family", [*PACKED, *OTHERS])
def test_each_family_on_packs(world, tmp_path, caplog, family):
    check(world, save_family(tmp_path / "model", family), tmp_path)
    assert "data.packing" not in caplog.text


@pytest.mark.parametrize("family", UNPACKED)
def test_a_model_that_would_leak_is_not_packed_and_says_so(world, tmp_path, caplog, family):
    check(world, save_family(tmp_path / "model", family), tmp_path)
    assert f"{family} runs one example at a time" in caplog.text


def test_packing_can_be_turned_off(world, tmp_path):
    check(world, save_family(tmp_path / "model", "gemma3_text"), tmp_path, data={"packing": False})


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_kind_of_adapter(world, tiny, tmp_path, adapter):
    family, sections = ADAPTERS[adapter]
    check(world, tiny(family), tmp_path, **sections)


def gradient_and_kept_bytes(world, folder, recompute):
    trainer = make_trainer(world, folder, backend="fsdp2", recompute=recompute, lora={"dropout": 0.3})
    trainer.load_adapter(random_adapter(trainer.spec).items())
    sizes = []

    def count(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        trainer.forward_backward(random_batch(), mean_loss)
    return trainer, trainer.adapter.flat.gradients, sum(sizes)


@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_recompute_keeps_less_and_gives_the_same_gradient_under_dropout(world, tiny, recompute):
    _, expected, all_bytes = gradient_and_kept_bytes(world, tiny("deepseek_v3"), {"granularity": "none"})
    trainer, gradient, kept = gradient_and_kept_bytes(world, tiny("deepseek_v3"), RECOMPUTE[recompute])
    torch.testing.assert_close(gradient, expected)
    assert kept < all_bytes
    if offload := trainer.recompute.offload:
        inputs = 3 * sum(map(len, random_batch())) * 64 * 4  # layers x tokens x hidden x fp32
        assert offload.bytes_out == offload.bytes_in == inputs


def test_bf16_is_close_to_fp32(world, tiny):
    found = []
    for dtype in ("float32", "bfloat16"):
        trainer = make_trainer(world, tiny("qwen3"), backend="fsdp2", model={"dtype": dtype})
        trainer.load_adapter(random_adapter(trainer.spec).items())
        trainer.forward_backward(random_batch(), mean_loss)
        result = trainer.step(1e-3)
        found.append([result.loss, result.grad_norm])
    assert found[1] == pytest.approx(found[0], rel=0.02)


def test_nf4_layers_take_under_30_percent_of_bf16(world, tiny):
    pytest.importorskip("bitsandbytes")

    def linear_bytes(quantize):
        model = {"dtype": "bfloat16", "quantize": quantize}
        scorer = make_trainer(world, tiny("qwen3"), backend="fsdp2", model=model).scorer
        return sum(tensor.nbytes for name, tensor in scorer.state_dict().items() if "_proj." in name)

    assert 0 < linear_bytes("nf4") < 0.3 * linear_bytes(None)


def test_a_model_with_no_linear_layers_is_refused(world, tiny):
    with pytest.raises(InputError, match="gpt2 have no nn"):
        make_trainer(world, tiny("gpt2"), backend="fsdp2")


def test_the_sft_loop_gives_the_megatron_backends_run(world, tiny, tmp_path):
    recipe = make_project(tmp_path, tiny("qwen3"))
    ours, theirs = (train_here(world, recipe, tmp_path / name, f"backend={name}") for name in ("fsdp2", "megatron"))
    assert curve(ours) == pytest.approx(curve(theirs), rel=1e-4)
