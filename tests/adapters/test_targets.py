"""Which projections a recipe's `lora` section selects, and how their adapters start."""

import math
from dataclasses import replace

import pytest
import torch

from lorafit.adapters.init import initial_adapter
from lorafit.adapters.resolve import adapter_spec
from lorafit.config.engine import LoraConfig
from lorafit.errors import InputError
from lorafit.models.families.spec import Attention, Experts, LayerSpec, Mlp, ModelShape

LAYER = LayerSpec(Attention(4, 2, 16), Mlp(96))
DENSE = ModelShape("llama", 64, 101, 1e-6, False, (LAYER,) * 12)
SPARSE = replace(DENSE, specs=(LAYER, replace(LAYER, feed_forward=Experts(4, 2, 32, True, shared_width=32))))
MIXTRAL = replace(DENSE, specs=(replace(LAYER, feed_forward=Experts(2, 2, 32, True, "moe", ("w1", "w3", "w2"))),))


def spec_of(shape, **lora):
    return adapter_spec(LoraConfig(**lora), shape.projections())


def modules(shape, **lora):
    return [module.removeprefix("model.layers.") for module in spec_of(shape, **lora).sites]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["layers.1.q_proj"], ["1.self_attn.q_proj"]),  # not layers 10 and 11
        (["model.layers.1.self_attn.q_proj"], ["1.self_attn.q_proj"]),
        (["layers.9-11.down_proj"], [f"{layer}.mlp.down_proj" for layer in (9, 10, 11)]),
        (["layers.0.mlp"], ["0.mlp.gate_proj", "0.mlp.up_proj", "0.mlp.down_proj"]),
        (["*.layers.0.*.linear_qkv"], [f"0.self_attn.{name}_proj" for name in "qkv"]),
        (["layers.0.linear_fc1", "layers.0.linear_proj"], ["0.self_attn.o_proj", "0.mlp.gate_proj", "0.mlp.up_proj"]),
        (["layers.0.g*"], ["0.mlp.gate_proj"]),
        ("layers.0.q_proj, layers.0.v_proj", ["0.self_attn.q_proj", "0.self_attn.v_proj"]),
    ],
)
def test_names_wildcards_and_ranges(targets, expected):
    assert modules(DENSE, target_modules=targets) == expected


def test_exclusions_are_taken_from_the_targets():
    found = modules(DENSE, target_modules=["q_proj"], exclude_modules=["layers.1-10", "lm_head"])
    assert found == ["0.self_attn.q_proj", "11.self_attn.q_proj"]


def test_excluding_routed_experts_keeps_the_shared_one():
    found = modules(SPARSE, target_modules=["down_proj"], exclude_modules=["experts"])
    assert found == ["0.mlp.down_proj", "1.mlp.shared_experts.down_proj"]


def test_mixtrals_experts_answer_to_the_usual_names():
    assert modules(MIXTRAL, target_modules=["up_proj"]) == ["0.moe.experts.0.w3", "0.moe.experts.1.w3"]


def test_every_misspelt_name_is_refused_with_the_nearest():
    with pytest.raises(InputError) as error:
        spec_of(DENSE, target_modules=["q_porj", "v_proj", "K_PROJ"], exclude_modules=["liner_fc2"])
    first, second, third = error.value.problems
    assert first.startswith("lora.target_modules: 'q_porj'") and "Did you mean q_proj?" in first
    assert "Did you mean k_proj?" in second
    assert third.startswith("lora.exclude_modules") and "Did you mean linear_fc2?" in third


@pytest.mark.parametrize(
    ("shape", "lora", "message"),
    [
        (DENSE, {"target_modules": ["gate"]}, "always stays frozen"),
        (DENSE, {"target_modules": ["layers.12"]}, "matches no projection.*model.layers.11"),
        (DENSE, {"target_modules": ["layers.8-12"]}, "matches no projection.*model.layers.11"),
        (DENSE, {"target_modules": ["layers.7-3"]}, "matches no projection"),
        (DENSE, {"target_modules": ["(q|v)_proj"]}, "matches no projection"),
        (DENSE, {"target_modules": " "}, "lora.target_modules"),
        (DENSE, {"target_modules": ["q_proj"], "exclude_modules": ["self_attn"]}, "leaves none"),
        (DENSE, {"expert_rank": 4}, "lora.expert_rank"),
        (SPARSE, {"dora": True}, "lora.dora: routed experts"),
        (SPARSE, {"exclude_modules": ["experts.0"]}, "3 of the 4 experts of model.layers.1.mlp.experts"),
    ],
)
def test_what_cannot_work_is_refused(shape, lora, message):
    with pytest.raises(InputError, match=message):
        spec_of(shape, **lora)


def test_the_fused_form_shares_an_a_within_each_layer_and_expert():
    sites = spec_of(SPARSE, type="fused", exclude_modules=["layers.0", "q_proj", "shared_experts"]).sites
    shared = {module: site.a_owner for module, site in sites.items() if site.a_owner != module}
    experts = [f"model.layers.1.mlp.experts.{expert}" for expert in range(4)]
    assert shared == {
        "model.layers.1.self_attn.v_proj": "model.layers.1.self_attn.k_proj",
        **{f"{expert}.up_proj": f"{expert}.gate_proj" for expert in experts},
    }


@pytest.mark.parametrize(("rslora", "scales"), [(False, (2, 8)), (True, (8, 16))])
def test_experts_take_their_own_rank_and_its_scale(rslora, scales):
    sites = spec_of(SPARSE, expert_rank=4, rslora=rslora).sites.values()
    found = {(site.projection.is_expert, site.rank, site.scale) for site in sites}
    assert found == {(False, 16, scales[0]), (True, 4, scales[1])}


def test_a_tensor_depends_only_on_the_seed_and_its_name():
    def start(seed, **lora):
        return dict(initial_adapter(spec_of(DENSE, **lora), "kaiming", seed))

    name = "model.layers.5.self_attn.v_proj.lora_A.weight"
    everything = start(0)
    assert torch.equal(everything[name], start(0, target_modules=["layers.5.v_proj"])[name])
    assert not torch.equal(everything[name], start(1)[name])
    assert not torch.equal(everything[name], everything[name.replace("v_proj", "k_proj")])
    assert not any(tensor.any() for name, tensor in everything.items() if "lora_B" in name)


@pytest.mark.parametrize(("init", "deviation"), [("kaiming", 1 / math.sqrt(3 * 96)), ("xavier", math.sqrt(2 / 112))])
def test_a_has_the_scale_of_its_init(init, deviation):
    tensors = initial_adapter(spec_of(DENSE, target_modules=["down_proj"]), init, 0)
    values = torch.cat([tensor for name, tensor in tensors if "lora_A" in name])
    assert values.std().item() == pytest.approx(deviation, rel=0.02)
