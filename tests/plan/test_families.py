"""Shapes against the models that transformers builds from the same config.json."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lorafit.errors import InputError
from lorafit.models.families import FAMILIES, read_shape
from lorafit.models.families.lookalike import rough_shape
from lorafit.models.families.spec import Experts
from lorafit.plan.weights import parameter_count
from tests import models
from tests.plan.shapes import SHAPES

REAL = sorted(folder.name for folder in SHAPES.iterdir() if folder.is_dir() and folder.name != "DeepSeek-V2-Lite")


def real(name):
    return json.loads((SHAPES / name / "config.json").read_text())


def tiny(family):
    model_type, features = models.FAMILIES[family]
    return {"model_type": model_type} | models.SIZES | features


def respelt(config_json):
    """As transformers writes it today, with every default filled in."""
    return json.loads(AutoConfig.for_model(**json.loads(json.dumps(config_json))).to_json_string(use_diff=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_fields_have_transformers_defaults(family):
    assert read_shape({"model_type": family}) == read_shape(respelt({"model_type": family}))


@pytest.mark.parametrize("name", REAL)
def test_old_and_new_spellings_agree(name):
    assert read_shape(real(name)) == read_shape(respelt(real(name)))


@pytest.mark.parametrize(
    "config_json",
    [
        *map(tiny, models.FAMILIES),
        tiny("qwen3_moe") | {"decoder_sparse_step": 2, "num_hidden_layers": 6, "mlp_only_layers": [3]},
        tiny("deepseek_v3") | {"q_lora_rank": None, "n_shared_experts": 2},
        tiny("glm4_moe_lite") | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    ],
    ids=lambda config_json: config_json["model_type"],
)
def test_shape_counts_the_weights_of_transformers_model(config_json):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config_json))))
    matrices = [p for name, p in model.named_parameters() if p.dim() > 1 and not name.endswith(".gate.weight")]
    shape = read_shape(config_json)
    assert parameter_count(shape) == sum(matrix.numel() for matrix in matrices)
    layers = model.model.layers
    assert [isinstance(spec.feed_forward, Experts) for spec in shape.specs] == [
        hasattr(layer.mlp, "experts") for layer in layers
    ]


def windows(config_json):
    return tuple(spec.mixer.window for spec in read_shape(config_json).specs)


def test_sliding_windows_follow_the_family():
    assert set(windows(real("Mistral-7B"))) == {4096}
    assert set(windows(real("Qwen2.5-7B"))) == {None}  # it states a window, and turns it off
    assert windows(tiny("qwen2")) == (None, None, 8)


@pytest.mark.parametrize(
    ("name", "change", "field"),
    [
        ("Qwen3-8B", {"hidden_act": "gelu"}, "hidden_act"),
        ("Qwen3-8B", {"attention_dropout": 0.1}, "attention_dropout"),
        ("Qwen3-8B", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Qwen3-8B", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("Qwen3-8B", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type"),
        ("Qwen3-8B", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type"),
        ("Qwen3-8B", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("Qwen3-8B", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("Qwen3-8B", {"layer_types": ["chunked_attention"] * 36}, "layer_types"),
        ("Qwen3-8B", {"layer_types": ["full_attention"]}, "layer_types"),
        ("Qwen3-8B", {"hidden_size": "large"}, "hidden_size"),
        ("Qwen3-8B", {"num_attention_heads": 0}, "num_attention_heads"),
        ("Mixtral-8x7B", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("DeepSeek-V3", {"scoring_func": "softmax"}, "scoring_func"),
        ("DeepSeek-V3", {"topk_group": 2}, "topk_group"),
        ("DeepSeek-V3", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(name, change, field):
    with pytest.raises(InputError, match=field) as raised:
        read_shape(real(name) | change)
    assert len(raised.value.problems) == 1


def test_an_unknown_family_is_pointed_to_the_other_backend_and_the_bridge():
    with pytest.raises(InputError, match=r"deepseek_v2.*backend=fsdp2.*model\.loader=bridge"):
        read_shape(real("DeepSeek-V2-Lite"))


def test_an_unknown_family_has_a_rough_shape_only_if_it_states_its_sizes():
    assert parameter_count(rough_shape(real("DeepSeek-V2-Lite"))) == pytest.approx(15.7e9, rel=0.05)
    assert rough_shape({"model_type": "gemma3", "text_config": real("Qwen3-8B")}).layers == 36
    assert rough_shape({"model_type": "gpt2", "n_layer": 12}) is None
