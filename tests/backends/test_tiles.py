"""A run in tiles gives the loss and the gradients of one without, which other tests hold to transformers."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafit.api.planning import plan_recipe
from lorafit.backends.lora import dropout
from lorafit.backends.megatron.layers import GatedMlp
from lorafit.config.load import load_config
from lorafit.data.datum import Datum
from lorafit.errors import InputError, RunError
from lorafit.models.families import FAMILIES as NATIVE
from tests.models import FAMILIES, save_tiny_model
from tests.plan.shapes import SHAPES
from tests.published import PUBLISHED, save_mxfp4, save_published
from tests.ranks import run_on_ranks
from tests.reference import LR, make_trainer, mean_loss, random_adapter, random_batch
from tests.trees import random_forest

EXACT = 1e-5
TILES = {"tile_tokens": 20}
DROPOUT, NF4 = {"lora": {"dropout": 0.3}}, {"model": {"quantize": "nf4"}}
# Enough heads for two groups on each of two ranks.
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 4}
CHANGES = {"qwen3": WIDE, "gpt_oss": WIDE, "qwen3_5": {"linear_num_key_heads": 4, "linear_num_value_heads": 8}}
ONE_RANK = {
    "llama2": ("llama2", {"lora": {"dora": True}}),
    "llama3, nf4, dropout": ("llama3", NF4 | DROPOUT),
    "mistral, offload": ("mistral", {"tiles": {"offload": True}}),
    "qwen2, upper layers": ("qwen2", {"lora": {"target_modules": ["layers.1.*.down_proj", "layers.2.*"]}}),
    "qwen3, dropout": ("qwen3", DROPOUT),
    "qwen3_moe, dropout": ("qwen3_moe", DROPOUT),
    "mixtral, fused": ("mixtral", {"lora": {"type": "fused"}}),
    "deepseek_v3, dropout": ("deepseek_v3", DROPOUT),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "qwen3_5, dropout": ("qwen3_5", DROPOUT),
    "qwen3_5_moe, nf4": ("qwen3_5_moe", {"model": {"quantize_experts": True}}),
    "qwen3_next": ("qwen3_next", {}),
    "gpt_oss": ("gpt_oss", {}),
    "mxfp4, dropout": ("mxfp4", DROPOUT),
}
LAYOUTS = {
    2: {
        "tensor": ("qwen3", {"tensor": 2, "sequence": False}),
        "sequence": ("qwen3", {"tensor": 2}),
        "tensor, experts": ("deepseek_v3", {"tensor": 2}),
        "tensor, delta net": ("qwen3_5", {"tensor": 2}),
        "pipeline": ("qwen3_moe", {"pipeline": 2}),
        "context, sinks": ("gpt_oss", {"context": 2}),
        "context, delta net": ("qwen3_5", {"context": 2}),
        "expert": ("qwen3_moe", {"expert": 2}),
    },
    4: {
        "tensor, context": ("llama3", {"tensor": 2, "context": 2}),
        "tensor, expert, data": ("qwen3_moe", {"tensor": 2, "expert": 4}),
    },
}


def uneven_loss(targets):
    """Each target has its own weight, so one that came out in another's place would show."""
    weights = (1 + targets.index % 5) / targets.batch_tokens
    return -(weights * targets.logprobs).sum(), {"entropy": (weights * targets.entropy).sum()}


def results(world, folder, batch, **sections):
    trainer = make_trainer(world, folder, data={"max_length": 72}, **sections)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    found = {"logprobs": trainer.logprobs(batch)}
    trainer.forward_backward(batch, uneven_loss, entropy=True)
    flat = trainer.adapter.flat
    flat.sum_gradients()
    found |= {name: x.clone() for name, x in flat.gather({"": flat.gradients})}
    step = trainer.step(LR)
    return found | {"loss": torch.tensor(step.loss), "entropy": torch.tensor(step.metrics["entropy"])}


def worst_error(world, folder, tiles=None, lengths=None, **sections):
    """Of the loss, the log-probs and each factor's gradient, as a share of its norm. By default, on prefix trees."""
    batch = random_batch(lengths=lengths) if lengths else random_forest(0, rows=9, longest=72)
    whole = results(world, folder, batch, **sections)
    tiled = results(world, folder, batch, recompute=TILES | (tiles or {}), **sections)
    return max(float((tiled[name] - x).norm() / x.norm().clamp(min=1e-30)) for name, x in whole.items())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "mxfp4":
            return save_mxfp4(folder)[0]
        return (save_tiny_model if family in FAMILIES else save_published)(folder, family, **CHANGES.get(family, {}))

    return save


@pytest.mark.parametrize("name", ONE_RANK)
def test_tiled_equals_untiled(world, model, name):
    family, sections = ONE_RANK[name]
    assert worst_error(world, model(family), **sections) < EXACT


def test_every_family_on_megatron_has_a_case():
    covered = {FAMILIES[family][0] if family in FAMILIES else family for family, _ in ONE_RANK.values()}
    covered |= {f"{family}_text" for family in covered & PUBLISHED.keys()}
    assert {name for name, family in NATIVE.items() if family.on_megatron} <= covered


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in LAYOUTS.items() for name in cases])
def test_tiled_equals_untiled_at_a_layout_under_dropout(model, tmp_path, ranks, name):
    family, parallel = LAYOUTS[ranks][name]
    check = worst_error, {"folder": model(family), "parallel": parallel} | DROPOUT
    assert max(run_on_ranks(ranks, tmp_path, {name: check})[name]) < EXACT


@pytest.mark.parametrize("lengths", [[3, 70], [70]], ids=["short", "idle"])
def test_expert_ranks_with_unequal_packs_take_as_many_tiles(model, tmp_path, lengths):
    check = worst_error, {"folder": model("qwen3_moe"), "parallel": {"expert": 2}, "lengths": lengths}
    assert max(run_on_ranks(2, tmp_path, {"uneven": check})["uneven"]) < EXACT


def test_the_mlp_sees_no_more_than_a_tile_and_runs_only_twice(world, model):
    trainer, seen = make_trainer(world, model("llama3"), recompute=TILES, data={"max_length": 72}), []
    mlp = next(module for module in trainer.model.modules() if isinstance(module, GatedMlp))
    mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    trainer.forward_backward(random_batch(lengths=[70]), mean_loss)
    assert seen == [17, 18, 17, 18] * 2


def test_the_tiles_gradients_are_summed_in_fp32(world, model):
    """With 200 equal tiles, a sum in bf16 would stop growing long before its end."""
    sections = {"model": {"dtype": "bfloat16"}, "data": {"max_length": 1600}, "lora": {"target_modules": ["down_proj"]}}
    example, norms = Datum([5] * 1600), []
    for recompute in ({}, {"tile_tokens": 8}):
        trainer = make_trainer(world, model("llama3"), recompute=recompute, **sections)
        trainer.load_adapter(random_adapter(trainer.spec).items())
        trainer.forward_backward([example], mean_loss)
        norms.append(trainer.step(LR).grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=3e-3)


def test_a_loss_that_is_not_finite_names_the_layer(world, tmp_path):
    file = save_tiny_model(tmp_path, "llama3") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0] = torch.nan
    save_file(tensors, file)
    trainer = make_trainer(world, tmp_path, recompute=TILES)
    trainer.forward_backward(random_batch(), mean_loss)
    with pytest.raises(RunError, match=r"loss is nan.*that of model\.layers\.1\."):
        trainer.step(LR)


def test_dropout_keeps_its_share_with_no_pattern_in_rows_or_columns():
    torch.manual_seed(0)
    size, rate = 1000, 0.3
    first, second = (dropout(torch.ones(size, size), rate, torch.arange(size), slice(0, size), size) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    noise = (first - 1) * ((1 - rate) / rate) ** 0.5  # of mean 0 and variance 1, if all is well
    assert abs(noise.mean()) < 4 / size
    assert abs((noise * (second - 1)).mean()) < 4 / size
    for lines in (noise, noise.T):
        correlations = (lines @ lines.T / size).fill_diagonal_(0)
        assert correlations.std() == pytest.approx(size**-0.5, rel=0.02)
        assert correlations.abs().max() < 6 * size**-0.5
        assert lines.mean(dim=1).abs().max() < 5 * size**-0.5


def llama_plan(card, tokens, *words):
    keys = [f"model.path={SHAPES / 'Llama-3.1-8B'}", f"data.train={__file__}", "model.quantize=nf4", "lora.rank=32"]
    return plan_recipe(load_config(None, [*keys, f"data.max_length={tokens}", *words]), 1, gpu=card)


@pytest.mark.parametrize(
    ("card", "tokens", "words", "offload", "tile"),
    [
        ("RTX4090", 16_384, "", False, 0),
        ("RTX4090", 49_152, "", True, 0),
        ("RTX4090", 131_072, "", True, 4096),
        ("H100", 500_000, "", True, 4096),
        ("RTX4090", 40_960, "recompute.offload=false", False, 4096),
        ("H100", 8192, "recompute.tile_tokens=512", False, 512),
    ],
)
def test_auto_goes_on_to_offload_and_tiles_only_when_nothing_less_fits(card, tokens, words, offload, tile):
    recompute = llama_plan(card, tokens, *words.split()).recompute
    assert (recompute.offload, recompute.tile_tokens) == (offload, tile)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("recompute.offload=false", "Memory: training needs"),
        ("recompute.tile_tokens=0", "Memory: training needs"),
        ("megatron.overrides.moe_expert_capacity_factor=1.0", "Memory: training needs"),
        ("recompute.tile_tokens=4096 megatron.overrides.moe_expert_capacity_factor=1.0", "would change the result"),
        ("recompute.tile_tokens=4096 backend=fsdp2", "fsdp2 cannot run in tiles"),
        ("recompute.tile_tokens=4096 recompute.granularity=none", "recompute.tile_tokens: has no effect"),
        ("recompute.tile_tokens=4096 recompute.granularity=full recompute.method=block", "every layer by itself"),
        ("recompute.tile_tokens=1", "is a number of tokens"),
    ],
)
def test_what_rules_out_offload_or_tiles_is_obeyed(words, said):
    with pytest.raises(InputError, match=said):
        llama_plan("RTX4090", 131_072, *words.split())
