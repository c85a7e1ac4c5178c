"""What only a GPU runs: bf16 kernels, compiled layers and FP8, each held to the eager fp32 step."""

from itertools import product

import numpy as np
import pytest
import torch
from peft import PeftModel

from lorafit.config.load import load_config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum
from lorafit.data.sft import load_sft
from tests.backends.test_adapters import add
from tests.commands import make_project, read_metrics, run_to_end
from tests.models import save_tiny_model
from tests.reference import LR, base_model, make_trainer, mean_loss, random_adapter, random_batch, reference_logprobs

pytestmark = pytest.mark.gpu

# Relative error in the loss and in the gradient, as a vector. An FP8 value has 3 bits of mantissa, and bf16 has 7.
BF16, FP8 = (5e-3, 5e-2), (3e-2, 3e-1)
FULL = {"granularity": "full", "method": "uniform", "num_layers": 1}
PACKS = [(37, 5, 21, 12, 30), (1100,), (300, 200, 90), (600,), (7, 9), (280, 210, 99), (1100, 1100, 40)]


def steps(world, folder, dtype, compile=False, model=None, packs=PACKS, **sections):
    """The loss and gradient of each pack, from the same adapter."""
    model = {"dtype": dtype} | (model or {})
    trainer = make_trainer(
        world, folder, model=model, train={"compile": compile}, data={"max_length": 1200}, **sections
    )
    found = []
    for seed, lengths in enumerate(packs):
        trainer.load_adapter(random_adapter(trainer.spec, seed).items())
        trainer.forward_backward(random_batch(seed, lengths), mean_loss)
        gradient = trainer.adapter.flat.gradients.clone()
        found.append((trainer.step(LR).loss, gradient))
    return found


def assert_close(found, exact, errors):
    for (loss, gradient), (exact_loss, exact_gradient) in zip(found, exact, strict=True):
        assert loss == pytest.approx(exact_loss, rel=errors[0])
        assert (gradient - exact_gradient).norm() <= errors[1] * exact_gradient.norm()


@pytest.mark.parametrize("family", ["llama2", "llama3", "mistral", "qwen2", "qwen3"])
def test_bf16(world, tiny, family):
    assert_close(steps(world, tiny(family), "bfloat16"), steps(world, tiny(family), "float32"), BF16)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_bf16_experts(world, tmp_path, family, compile):
    # Every token goes to every expert: otherwise rounding changes a few choices, and with them the gradient.
    folder = save_tiny_model(tmp_path, family, num_experts_per_tok=8, n_group=1)
    assert_close(steps(world, folder, "bfloat16", compile), steps(world, folder, "float32"), BF16)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_compiled(world, tiny, family):
    found = steps(world, tiny(family), "bfloat16", compile=True)
    assert_close(found, steps(world, tiny(family), "float32"), BF16)


@pytest.mark.parametrize(
    "recompute",
    [FULL | {"offload": True}, {"granularity": "selective", "modules": ["core_attn", "layernorm"]}],
    ids=str,
)
def test_compiled_recompute(world, tiny, recompute):
    found = steps(world, tiny("qwen3"), "bfloat16", compile=True, recompute=recompute)
    assert_close(found, steps(world, tiny("qwen3"), "float32"), BF16)


def test_compiled_recompute_draws_the_same_dropout(world, tiny):
    lora = {"dropout": 0.3}
    found = steps(world, tiny("qwen3"), "bfloat16", compile=True, recompute=FULL, lora=lora)
    assert_close(found, steps(world, tiny("qwen3"), "float32", lora=lora), BF16)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_compiled_tiles_with_offload_and_dropout(world, tiny, family):
    lora, tiles = {"dropout": 0.3}, {"tile_tokens": 16, "offload": True}
    found = steps(world, tiny(family), "float32", compile=True, recompute=tiles, lora=lora)
    assert_close(found, steps(world, tiny(family), "float32", lora=lora), (1e-4, 1e-4))


def test_cuda_graphs_replay_other_packs_trees_and_adapters(world, tiny):
    """Every pack here is padded to one size, so all but each adapter's first two are replays."""
    batches = [random_batch(seed, lengths) for seed, lengths in enumerate([(90, 30), (200,), (7, 9, 150), (120, 60)])]
    batches += [[*batch, Datum(np.append(batch[0].tokens[:70], [1, 2]), np.ones(72, bool))] for batch in batches[::3]]
    found = {}
    for graphs in (True, False):
        train = {"compile": True, "cuda_graphs": graphs, "micro_batch_tokens": 256}
        trainer = make_trainer(world, tiny("qwen3"), model={"dtype": "bfloat16"}, train=train)
        adapters, found[graphs] = [add(trainer, lora) for lora in ({"rank": 4}, {"rank": 8, "dora": True})], []
        for batch, adapter in product(batches, adapters):
            trainer.base.forward_backward(adapter, batch, mean_loss)
            gradient = adapter.flat.gradients.clone()
            found[graphs].append((trainer.base.step(adapter, 1e-4, clip=1.0).loss, gradient))
        replayed = trainer.base._graphs  # None if its own check has dropped them
        assert bool(replayed and all(replayed._recordings[each].passes[256] for each in adapters)) == graphs
    assert_close(found[True], found[False], BF16)


def test_fp8(world, tiny):
    found = steps(world, tiny("qwen3"), "bfloat16", compile=True, model={"quantize": "fp8"})
    assert_close(found, steps(world, tiny("qwen3"), "float32"), FP8)


def test_compiled_nf4_with_dora(world, tiny):
    pytest.importorskip("bitsandbytes")
    settings = {"model": {"quantize": "nf4"}, "lora": {"dora": True}}
    found = steps(world, tiny("qwen3"), "bfloat16", compile=True, **settings)
    assert_close(found, steps(world, tiny("qwen3"), "bfloat16", **settings), BF16)


def test_an_offloaded_base_leaves_the_gpu(world, tiny):
    trainer = make_trainer(world, tiny("qwen3"))
    before = torch.cuda.memory_allocated()
    with trainer.base_offloaded():
        assert before - torch.cuda.memory_allocated() >= sum(buffer.nbytes for buffer in trainer.model.buffers())


def test_the_command_trains_with_its_defaults_and_peft_agrees(tiny, tmp_path):
    recipe = make_project(tmp_path, tiny("qwen3"))
    recipe.write_text("model: {path: model}\ndata: {train: train.jsonl, eval: train.jsonl, max_length: 64}\n")
    run_to_end("sft", recipe, "--output", tmp_path / "run", "train.epochs=20", "optimizer.lr=3e-3")
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["loss"] < first["loss"] - 1
    config = load_config(recipe, [])
    rows = load_sft(config, Renderer.new(config)).train
    model = PeftModel.from_pretrained(base_model(tmp_path / "model"), tmp_path / "run/adapter", torch_device="cpu")
    expected = -reference_logprobs(model, [rows[n] for n in range(len(rows))]).mean().item()
    assert last["eval_loss"] == pytest.approx(expected, rel=BF16[0])
