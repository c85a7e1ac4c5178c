"""The estimate against the peak of live tensor bytes while the real Trainer runs its largest micro-batch."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lorafit.api.planning import plan_recipe
from lorafit.benchmark.contenders import random_weights
from lorafit.config.load import load_config
from lorafit.plan.gpus import GIB
from lorafit.plan.memory import training_phase
from tests.models import save_tiny_model
from tests.plan.live_bytes import LiveBytes
from tests.plan.shapes import SHAPES
from tests.published import save_mxfp4, save_published
from tests.ranks import run_on_ranks
from tests.single import build_trainer

TOO_LOW, TOO_HIGH = 0.03, 0.1  # too low an estimate runs out of memory, so that side must lie within `auto`'s headroom
# Small enough to run, and in a real model's proportions. Activations are most of the peak, so that they are tested.
SIZES = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
EXPERTS = {"qwen3_moe": {"num_experts_per_tok": 4, "moe_intermediate_size": 48}}
QWEN3_5, HYBRID = ("qwen3_5", "qwen3_5_moe"), {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
NONE, SELECTIVE, FULL = (f"recompute.granularity={name}" for name in ("none", "selective", "full"))
BLOCK = f"{FULL} recompute.method=block recompute.num_layers"
TILES = "recompute.tile_tokens=256 data.max_length=2048"
ONE_RANK = [
    f"qwen3 {NONE}",
    f"qwen3 {NONE} model.dtype=bfloat16 data.max_length=512",
    f"llama3 {NONE} lora.target_modules=[q_proj,v_proj]",
    f"llama3 {NONE} lora.target_modules=layers.2-3.*",
    f"llama3 {NONE} lora.dropout=0.1",
    f"llama3 {NONE} lora.dora=true",
    f"llama3 {FULL} model.quantize=nf4",
    f"llama3 {SELECTIVE}",
    f"llama3 {SELECTIVE} recompute.modules=[layernorm,core_attn]",
    f"llama3 {FULL} data.max_length=512 train.micro_batch_tokens=2048",
    f"llama3 {FULL} recompute.num_layers=2",
    f"llama3 {BLOCK}=3",
    f"llama3 {TILES}",
    f"llama3 {TILES} lora.dropout=0.1 model.quantize=nf4",
    f"qwen3_moe {TILES}",
    f"deepseek_v3 {TILES}",
    f"qwen3_5 {TILES}",
    f"qwen3_moe {NONE}",
    f"qwen3_moe {SELECTIVE}",
    f"qwen3_moe {SELECTIVE} recompute.modules=[moe_act]",
    f"qwen3_moe {FULL}",
    f"mixtral {FULL}",
    f"deepseek_v3 {NONE}",
    f"glm4_moe_lite {NONE}",
    f"glm4_moe_lite {FULL}",
    f"qwen3_5 {NONE}",
    f"qwen3_5_moe {NONE}",
    f"qwen3_5_moe {FULL} model.quantize_experts=true",
    f"gpt_oss {NONE}",
    f"mxfp4 {FULL}",
    f"qwen3 {NONE} backend=fsdp2",
    f"qwen3 {NONE} backend=fsdp2 model.dtype=bfloat16",
    f"llama3 {SELECTIVE} backend=fsdp2",
    f"llama3 {FULL} backend=fsdp2",
    f"qwen3_moe {NONE} backend=fsdp2",
    f"qwen3_5 {NONE} backend=fsdp2 train.micro_batch_tokens=4096",  # which does not pack them
    f"qwen3_5_moe {FULL} backend=fsdp2 model.dtype=bfloat16",
    f"gpt_oss {NONE} backend=fsdp2",
]
TWO_RANKS = [
    f"qwen3 {NONE} parallel.tensor=2",
    f"llama3 {SELECTIVE} parallel.tensor=2",
    f"llama3 {FULL} parallel.tensor=2 parallel.sequence=false",
    f"llama3 {NONE} parallel.pipeline=2",
    f"llama3 {FULL} parallel.pipeline=2",
    f"qwen3 {NONE} parallel.context=2",
    f"qwen3_moe {NONE} parallel.expert=2",
    f"qwen3_moe {FULL} parallel.expert=2",
    f"qwen3_moe {FULL} parallel.expert=2 parallel.tensor=2",
    f"qwen3_moe {FULL} parallel.tensor=2",
    f"qwen3_moe {FULL} parallel.pipeline=2",
    f"mixtral {NONE} parallel.tensor=2",
    f"llama3 {TILES} parallel.tensor=2",
    f"llama3 {TILES} parallel.context=2",
    f"llama3 {TILES} parallel.pipeline=2",
    f"llama3 {FULL} backend=fsdp2",
    f"llama3 {NONE} backend=fsdp2 parallel.tensor=2",
]
FULL_SIZE = [
    f"Qwen3-0.6B {NONE} data.max_length=4096",
    f"Qwen2.5-7B {FULL} data.max_length=16384",
]


def compare(world, folder, overrides, fake=False):
    """The estimate and this rank's measured peak, in bytes."""
    flags = {"model.path": str(folder), "data.train": __file__}
    plan = plan_recipe(load_config(None, ["data.max_length=1024", "lora.rank=8", *overrides], flags), world.size)
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext(), LiveBytes() as memory:
        base = random_weights(plan.shape, torch.bfloat16, world.device) if fake else None
        trainer = build_trainer(plan, world, base)
        del base
        gc.collect()
        memory.ledger.peak = 0
        trainer.probe_memory(plan.settings.data.max_length)
    return training_phase(plan).total * GIB, memory.ledger.peak


def assert_close_and_not_too_low(figures):
    estimate, measured = max(figures, key=lambda pair: pair[1])
    print(f"estimate {estimate / 2**20:.2f} MiB, measured {measured / 2**20:.2f} MiB: {estimate / measured - 1:+.1%}")
    assert 1 - TOO_LOW <= estimate / measured <= 1 + TOO_HIGH


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    families = {case.split()[0] for case in ONE_RANK + TWO_RANKS}
    heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    folders = {family: save_published(root / family, family, **SIZES | heads | HYBRID) for family in QWEN3_5}
    folders |= dict(zip(("mxfp4", "gpt_oss"), save_mxfp4(root), strict=True))
    others = families - folders.keys()
    return folders | {each: save_tiny_model(root / each, each, **SIZES | EXPERTS.get(each, {})) for each in others}


@pytest.fixture(scope="module")
def on_cpu(world):
    if world.device.type != "cpu":
        pytest.skip("on a GPU, scripts/check_memory.py makes this comparison")
    return world


@pytest.fixture(scope="module")
def two_ranks(small, tmp_path_factory):
    words = {case: case.split() for case in TWO_RANKS}
    checks = {case: (compare, {"folder": small[family], "overrides": rest}) for case, (family, *rest) in words.items()}
    return run_on_ranks(2, tmp_path_factory.mktemp("ranks"), checks)


@pytest.mark.parametrize("case", ONE_RANK)
def test_estimate_on_one_rank(on_cpu, small, case):
    family, *overrides = case.split()
    assert_close_and_not_too_low([compare(on_cpu, small[family], overrides)])


@pytest.mark.parametrize("case", TWO_RANKS)
def test_estimate_of_the_fullest_rank(two_ranks, case):
    assert_close_and_not_too_low(two_ranks[case])


@pytest.mark.parametrize("case", FULL_SIZE)
def test_estimate_of_a_full_size_model(on_cpu, case):
    name, *overrides = case.split()
    assert_close_and_not_too_low([compare(on_cpu, SHAPES / name, [*overrides, "model.dtype=bfloat16"], fake=True)])
