"""Our adapters in PEFT, and PEFT's in ours."""

import pytest
import torch
from peft import LoraConfig as PeftConfig
from peft import get_peft_model

from lorafit.adapters.init import starting_adapter
from lorafit.adapters.peft import write_adapter
from lorafit.adapters.resolve import adapter_spec
from lorafit.config.engine import LoraConfig
from lorafit.errors import InputError, RunError
from lorafit.models.families import read_shape
from lorafit.models.files import read_config
from tests.reference import (
    base_model,
    make_trainer,
    merged_model,
    peft_model,
    random_adapter,
    random_batch,
    reference_logprobs,
)

FORMS = {
    "plain": {},
    "fused": {"type": "fused"},
    "rslora": {"rslora": True},
    "expert_rank": {"expert_rank": 3},
    "expert_rank_rslora": {"expert_rank": 1, "rslora": True},
    "only_up": {"target_modules": ["up_proj"]},
    "only_down": {"target_modules": ["down_proj", "o_proj"], "expert_rank": 2},
    "one_layer": {"target_modules": ["layers.1"]},
    "no_experts": {"exclude_modules": ["experts"]},
    "dropout": {"dropout": 0.1},
}
FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3"]


def spec_of(folder, **lora):
    return adapter_spec(LoraConfig(**lora), read_shape(read_config(str(folder))).projections())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_computes_the_update_of_every_form_and_we_read_it_back(tiny, tmp_path, recwarn, family, form):
    spec = spec_of(tiny(family), rank=4, **FORMS[form])
    tensors, batch = random_adapter(spec), random_batch(lengths=[20])
    with torch.no_grad():
        expected = reference_logprobs(merged_model(base_model(tiny(family)), spec, tensors), batch)
        found = reference_logprobs(peft_model(base_model(tiny(family)), spec, tensors, tmp_path).eval(), batch)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert not [warning for warning in recwarn if "missing adapter keys" in str(warning.message)]

    continued = {"from_adapter": str(tmp_path), **FORMS[form]}
    assert spec_of(tiny(family), **continued) == spec
    torch.testing.assert_close(dict(starting_adapter(LoraConfig(**continued), spec, 0, None)), tensors, rtol=0, atol=0)


def save_from_peft(folder, base, **settings):
    settings = {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": ["q_proj", "down_proj"],
        "init_lora_weights": False,
    } | settings
    model = get_peft_model(base_model(base), PeftConfig(**settings))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}, {"use_dora": True}, {"layers_to_transform": [1]}])
def test_an_adapter_made_by_peft_is_continued_with_its_own_settings(world, tiny, tmp_path, settings):
    model = save_from_peft(tmp_path, tiny("qwen3"), **settings)
    trainer = make_trainer(world, tiny("qwen3"), lora={"from_adapter": str(tmp_path), "rank": 3, "alpha": 5})
    with torch.no_grad():
        expected = reference_logprobs(model, random_batch())
    torch.testing.assert_close(trainer.logprobs(random_batch()), expected, rtol=0, atol=1e-4)


def test_a_saved_config_still_leaves_to_the_adapter_what_was_not_stated(tiny, tmp_path):
    save_from_peft(tmp_path, tiny("qwen3"))
    spec = spec_of(tiny("qwen3"), **LoraConfig(from_adapter=str(tmp_path)).model_dump())
    assert (spec.rank, spec.alpha, len(spec.sites)) == (3, 5, 6)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({}, {"rank": 16}, "lora.rank: it is 16, but .* has 3"),
        ({}, {"alpha": 32}, "lora.alpha"),
        ({}, {"dora": True}, "lora.dora"),
        ({}, {"target_modules": ["q_proj"]}, "adapts model.layers.0.mlp.down_proj"),
        ({}, {"exclude_modules": ["lm_head", "layers.0"]}, "adapts model.layers.0.mlp.down_proj"),
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "trains biases"),
        ({"init_lora_weights": "olora"}, {}, "changes the base weights"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_disagrees_or_cannot_be_honoured_is_refused_by_name(tiny, tmp_path, theirs, ours, message):
    save_from_peft(tmp_path, tiny("llama2"), **theirs)
    with pytest.raises(InputError, match=message):
        spec_of(tiny("llama2"), from_adapter=str(tmp_path), **ours)


def test_an_adapter_of_another_model_is_refused(tiny, tmp_path):
    save_from_peft(tmp_path, tiny("qwen3"))
    with pytest.raises(InputError, match=r"q_proj.lora_B.weight is \(128, 3\), and this model needs \(64, 3\)"):
        spec_of(tiny("llama2"), from_adapter=str(tmp_path))


def test_separate_as_cannot_be_continued_as_fused(tiny, tmp_path):
    save_from_peft(tmp_path, tiny("qwen3"), target_modules=["q_proj", "k_proj"])
    lora = {"from_adapter": str(tmp_path), "type": "fused"}
    with pytest.raises(InputError, match=r"lora\.type"):
        list(starting_adapter(LoraConfig(**lora), spec_of(tiny("qwen3"), **lora), 0, None))


def test_a_run_folder_and_a_cut_file_are_explained(tiny, tmp_path):
    save_from_peft(tmp_path / "adapter", tiny("qwen3"))
    with pytest.raises(InputError, match=r"Did you mean .*adapter\?"):
        spec_of(tiny("qwen3"), from_adapter=str(tmp_path))
    weights = tmp_path / "adapter" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        spec_of(tiny("qwen3"), from_adapter=str(weights.parent))


def test_an_incomplete_adapter_is_not_written(tiny, tmp_path):
    spec = spec_of(tiny("qwen3"))
    with pytest.raises(RunError, match=r"layers\.0\.self_attn\.q_proj\.lora_A"):
        write_adapter(tmp_path, spec, list(random_adapter(spec).items())[1:], base_model="tiny")
    assert not any(tmp_path.iterdir())
