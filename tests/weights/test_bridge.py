"""Megatron-Bridge as the loader, installed as docs/models.md says."""

import json
import shutil
from importlib.util import find_spec

import pytest
from safetensors.torch import save_file

from lorafit.adapters.merge import merged_tensors
from lorafit.errors import InputError
from lorafit.models.weights import base_tensors
from tests.models import save_tiny_model
from tests.reference import (
    base_model,
    check_training,
    make_trainer,
    random_adapter,
    random_batch,
    reference_logprobs,
    train,
)

pytestmark = pytest.mark.skipif(not find_spec("megatron.bridge"), reason="needs Megatron-Bridge: see docs/models.md")

EXPERTS = {"head_dim": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
OUTSIDE_OUR_TABLE = {
    "glm4_moe": {**EXPERTS, "n_routed_experts": 4, "attention_bias": True, "use_qk_norm": True},
    "hy_v3": {**EXPERTS, "num_experts": 4},
}
# Families that come with their own config class, and the one whose layers they have.
WITH_OWN_CODE = {"mimo": ("qwen2", "Qwen2Config"), "kimi_k2": ("deepseek_v3", "DeepseekV3Config")}
# Without the features that the bridge refuses.
PLAINER = {"qwen2": {"use_sliding_window": False}, "llama3": {"rope_parameters": {"rope_type": "default"}}}


def save(folder, family):
    return save_tiny_model(folder, family, **PLAINER.get(family, {}))


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"])
def test_bridge_and_native_loading_train_alike(world, tmp_path, family):
    folder = save(tmp_path, family)
    trainers = [make_trainer(world, folder, model={"loader": loader}) for loader in ("native", "bridge")]
    assert trainers[0].spec == trainers[1].spec
    for trainer in trainers:
        trainer.load_adapter(random_adapter(trainer.spec).items())
    native, bridged = (train(trainer, [random_batch(0), random_batch(1)]) for trainer in trainers)
    assert bridged == pytest.approx(native, rel=1e-6)


@pytest.mark.parametrize("family", OUTSIDE_OUR_TABLE)
def test_auto_takes_the_bridge_for_a_family_outside_our_table(world, tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", family, **OUTSIDE_OUR_TABLE[family])
    # PEFT does not load adapters on Hy3's experts, so the test below covers those.
    check_training(world, folder, tmp_path, lora={"target_modules": ["self_attn"]} if family == "hy_v3" else {})


def test_adapters_keep_the_checkpoints_names_where_they_are_not_ours(world, tmp_path):
    base = save_tiny_model(tmp_path / "base", "hy_v3", **OUTSIDE_OUR_TABLE["hy_v3"])
    trainer = make_trainer(world, base)
    assert "model.layers.1.mlp.shared_mlp.up_proj" in trainer.spec.sites
    adapter, merged = random_adapter(trainer.spec), shutil.copytree(base, tmp_path / "merged")
    trainer.load_adapter(adapter.items())
    save_file(dict(merged_tensors(base_tensors(base), trainer.spec, adapter)), merged / "model.safetensors")
    expected = reference_logprobs(base_model(merged), random_batch())
    assert trainer.logprobs(random_batch()).tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", WITH_OWN_CODE)
def test_a_family_with_its_own_config_class_needs_trust(world, tmp_path, family):
    like, parent = WITH_OWN_CODE[family]
    folder = shutil.copytree(save(tmp_path / "like", like), tmp_path / family)
    code = f"from transformers import {parent}\n\nclass Own({parent}):\n    model_type = {family!r}\n"
    (folder / "configuration.py").write_text(code)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": family, "auto_map": {"AutoConfig": "configuration.Own"}}
    config |= {"scoring_func": "sigmoid"} if family == "kimi_k2" else {}  # as Kimi-K2's own config.json has
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"model\.trust_remote_code"):
        make_trainer(world, folder)
    check_training(world, folder, tmp_path, lambda: base_model(tmp_path / "like"), model={"trust_remote_code": True})


@pytest.mark.parametrize(("family", "message"), [("llama2", "add_bias_linear"), ("qwen2", "use_sliding_window")])
def test_what_our_layers_would_not_compute_is_refused_by_name(world, tiny, family, message):
    with pytest.raises(InputError, match=f"{message}.*backend=fsdp2"):
        make_trainer(world, tiny(family), model={"loader": "bridge"})


def test_a_bias_that_the_bridge_does_not_map_is_refused(world, tmp_path):
    with pytest.raises(InputError, match=r"proj\.bias.*backend=fsdp2"):
        make_trainer(world, save_tiny_model(tmp_path, "qwen3", attention_bias=True), model={"loader": "bridge"})


@pytest.mark.parametrize("loader", ["auto", "bridge"])
def test_any_other_family_is_pointed_to_fsdp2(world, tiny, loader):
    with pytest.raises(InputError, match="backend=fsdp2"):
        make_trainer(world, tiny("phi3"), model={"loader": loader}, backend="megatron")
