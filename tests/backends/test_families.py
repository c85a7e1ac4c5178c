"""Qwen3.5, Qwen3-Next and gpt-oss, as published, train on Megatron as they do in transformers."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from lorafit.adapters.merge import merge_block
from lorafit.data.datum import Datum
from lorafit.kernels import nf4
from lorafit.kernels.check import Check, Sizes
from lorafit.kernels.delta_rule import convolve, delta_rule, earlier_rows, schedule, stepwise_delta_rule
from lorafit.models.weights import expert_view, stack_name
from tests.models import VOCAB
from tests.published import published_model, save_mxfp4, save_published
from tests.ranks import run_on_ranks
from tests.reference import TOLERANCE, make_trainer, random_adapter, reference_logprobs, reference_train, train
from tests.trees import random_forest

FULL = {"recompute": {"granularity": "full"}}
SELECTIVE = {"recompute": {"granularity": "selective", "modules": ["core_attn", "layernorm", "moe_act"]}}
NF4 = {"model": {"quantize_experts": True}}
CHANGES = {
    "gpt_oss": {"swiglu_limit": 1.0},  # so that it clamps
    # With the usual eps this one norms an output of almost zero, and transformers' own gradient is good to only 1e-4.
    "qwen3_5_moe_text": {"rms_norm_eps": 1e-3},
}
ONE_RANK = {
    "dense": ("qwen3_5", {}),
    "dense_upper_half": ("qwen3_5", {"lora": {"target_modules": ["in_proj_z", "layers.1.*"]}, **FULL}),
    "stacked": ("qwen3_5_moe", FULL),
    "one_by_one": ("one_by_one", SELECTIVE),
    "text_only": ("qwen3_5_moe_text", {"data": {"packing": False, "max_length": 200}}),
    "next": ("qwen3_next", {}),
    "gpt_oss": ("gpt_oss", SELECTIVE),
    "mxfp4": ("mxfp4", {}),
    "nf4": ("qwen3_5_moe", NF4),
}
TWO_RANKS = {
    "delta_tp": ("qwen3_5_moe", {"tensor": 2}, {}),
    "delta_tp_beyond_key_heads": ("one_key_head", {"tensor": 2}, {}),
    "delta_cp": ("qwen3_5", {"context": 2}, {}),
    "delta_pp": ("qwen3_5", {"pipeline": 2}, {}),
    "delta_ep": ("qwen3_5_moe", {"expert": 2}, {}),
    "delta_dp": ("qwen3_5_moe", {}, {}),
    "next_tp": ("qwen3_next", {"tensor": 2}, {}),
    "next_cp": ("qwen3_next", {"context": 2}, {}),
    "next_pp": ("qwen3_next", {"pipeline": 2}, {}),
    "next_ep": ("qwen3_next", {"expert": 2}, {}),
    "nf4_tp": ("qwen3_5_moe", {"tensor": 2}, NF4),
    "mxfp4_tp": ("mxfp4", {"tensor": 2}, {}),  # which cuts a block in two
    "mxfp4_ep": ("mxfp4", {"expert": 2}, {}),
    "gpt_oss_dp": ("gpt_oss", {}, {}),
    "gpt_oss_cp": ("gpt_oss", {"context": 2}, {}),
    "gpt_oss_pp": ("gpt_oss", {"pipeline": 2}, {}),
}


def long_branches():
    """They part before, at and after the end of the delta rule's first chunk, and in its third."""
    random = np.random.default_rng(0)
    trunk = random.integers(VOCAB, size=150)
    rows = [trunk, *(np.concatenate([trunk[:cut], random.integers(VOCAB, size=9)]) for cut in (2, 63, 64, 65, 131))]
    return [Datum(row, np.arange(len(row)) > len(row) - 12) for row in rows]


BATCHES = [long_branches(), random_forest(0, rows=5)]


def with_adapter(model, spec, tensors):
    """transformers' model on W + BA."""
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def call(**inputs):
        merged = {name: weight.clone() for name, weight in weights.items()}
        for module, site in spec.sites.items():
            weight = merged.get(f"{module}.weight")
            if site.projection.is_expert:
                stack = merged[stack_name(module)]
                weight = expert_view(stack, module, site.projection.interleaved)
                weight = stack.as_strided(weight.shape, weight.stride(), weight.storage_offset())  # a writable view
            weight += site.scale * tensors[site.b_name] @ tensors[site.a_name]
        return torch.func.functional_call(model, merged, kwargs=inputs)

    return call


def reference_model(folder, quantize_experts):
    model = published_model(folder.with_name("expanded") if folder.name == "mxfp4" else folder)
    for module in model.modules():
        if hasattr(module, "limit"):  # transformers 5.17 takes 7, whatever the config says
            module.limit = model.config.swiglu_limit
    for name, weight in model.named_parameters():
        if quantize_experts and ".experts." in name:
            from bitsandbytes.functional import dequantize_4bit, quantize_4bit

            weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=nf4.BLOCK, quant_type="nf4"))
    return model


_EXPECTED = {}


def trains_as_transformers_does(world, folder, **sections):
    trainer = make_trainer(world, folder, **{"data": {"max_length": 200}} | sections)
    assert trainer.plan.settings.backend == "megatron"
    spec, is_nf4 = trainer.spec, trainer.plan.expert_form == "nf4"
    start = random_adapter(spec)
    trainer.load_adapter(start.items())
    saved, logprobs = dict(trainer.adapter_state()), trainer.logprobs(BATCHES[0])
    merged = {name: tensor.cpu() for layer in trainer.merged_tensors() for name, tensor in layer.items()}
    figures = train(trainer, BATCHES)
    if not world.is_leader:
        return figures
    torch.testing.assert_close(saved, start, rtol=0, atol=0)
    key = str(folder), repr(spec), is_nf4
    if key not in _EXPECTED:
        base, tensors = reference_model(Path(folder), is_nf4), {n: t.clone().requires_grad_() for n, t in start.items()}
        model = with_adapter(base, spec, tensors)
        with torch.no_grad():
            first = reference_logprobs(model, BATCHES[0])
        _EXPECTED[key] = base.state_dict(), first, reference_train(model, list(tensors.values()), BATCHES)
    weights, wanted_logprobs, wanted_figures = _EXPECTED[key]
    torch.testing.assert_close(logprobs, wanted_logprobs, rtol=0, atol=TOLERANCE)
    assert figures == pytest.approx(wanted_figures, rel=TOLERANCE)
    for module, site in spec.sites.items():
        if not site.projection.is_expert:
            whole = merge_block(site, weights[f"{module}.weight"], start[site.a_name], start[site.b_name], None)
            torch.testing.assert_close(merged[f"{module}.weight"], whole)
    return figures


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")

    @cache
    def save(name):
        if name == "mxfp4":
            return save_mxfp4(root)[0]
        if name == "one_by_one":
            return save_published(root / name, "qwen3_5_moe", one_by_one=True)
        if name == "one_key_head":
            return save_published(root / name, "qwen3_5", num_key_value_heads=1)
        return save_published(root / name, name, **CHANGES.get(name, {}))

    return save


@pytest.fixture(scope="module")
def two(published, tmp_path_factory):
    checks = {
        name: (trains_as_transformers_does, {"folder": published(family), "parallel": parallel} | FULL | sections)
        for name, (family, parallel, sections) in TWO_RANKS.items()
    }
    return run_on_ranks(2, tmp_path_factory.mktemp("two"), checks)


@pytest.mark.parametrize("name", ONE_RANK)
def test_on_one_rank(world, published, name):
    family, sections = ONE_RANK[name]
    trains_as_transformers_does(world, published(family), **sections)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_on_two_ranks(two, name):
    first, second = two[name]
    assert first == second


@pytest.mark.parametrize("family", ["mxfp4", "qwen3_5_moe"])
def test_quantised_experts_stay_in_four_bits(world, published, family):
    trainer = make_trainer(world, published(family), **NF4)
    held = sum(buffer.nbytes for name, buffer in trainer.model.named_buffers() if ".experts." in name)
    assert 0.5 < held / sum(p.in_features * p.out_features for p in trainer.projections if p.is_expert) < 0.65


@pytest.mark.parametrize("seed", range(6))
def test_the_delta_rule_and_the_convolution_follow_any_tree(seed):
    random, runs, parents = np.random.default_rng(seed), [], []
    for length in random.choice([1, 2, 30, 63, 64, 65, 130], size=7).tolist():
        runs += [length, int(random.integers(len(parents))) if parents and random.random() < 0.8 else -1]
        parents += [runs[-1], *range(len(parents), len(parents) + length - 1)]
    torch.manual_seed(seed)
    tokens, runs = len(parents), torch.tensor(runs)
    q, k = torch.nn.functional.normalize(torch.randn(2, tokens, 2, 6), dim=3)
    inputs = [
        q,
        k,
        torch.randn(tokens, 4, 5),
        -torch.rand(tokens, 4) * torch.tensor([0, 0.02, 1, 9]),
        torch.rand(tokens, 4),
    ]
    inputs, grad = [x.clone().requires_grad_() for x in inputs], torch.randn(tokens, 4, 5)
    found, wanted = (rule(*inputs, runs) for rule in (delta_rule, stepwise_delta_rule))
    found, wanted = ([out, *torch.autograd.grad(out, inputs, grad)] for out in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=TOLERANCE, atol=TOLERANCE)

    x, taps = torch.randn(tokens, 3), torch.randn(3, 3)
    padded, parent = torch.cat([x, torch.zeros(1, 3)]), torch.tensor([*parents, -1])
    formula = x * taps[2] + padded[parent[:-1]] * taps[1] + padded[parent[parent[:-1]]] * taps[0]
    torch.testing.assert_close(convolve(x, taps, earlier_rows(runs.numpy().tobytes(), 2, x.device)), formula)


def test_short_common_prefixes_take_one_call_of_the_delta_rule():
    runs = np.array([200, -1, 90, 3, 80, 204, 70, 40])
    assert len(schedule(runs.tobytes(), torch.device("cpu")).levels) == 1


def test_the_check_before_step_1_covers_the_delta_rule_and_mxfp4(world):
    sizes = Sizes(16, 32, delta_net=(1, 2, 8, 8), mxfp4=True)
    findings = {each.operation: each.problem for each in Check(sizes, world.device, torch.float32, None).findings()}
    assert (findings["delta_rule"], findings["mxfp4"]) == (None, None)
