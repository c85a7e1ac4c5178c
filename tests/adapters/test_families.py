"""Each family as it is published: trained, then exported, merged, synced and continued."""

import json
import re
import shutil
import warnings
from functools import cache

import peft
import pytest
import torch
from safetensors.torch import load_file

from lorafit.adapters.merge import merged_tensors
from lorafit.adapters.peft import write_adapter
from lorafit.adapters.peft_config import PEFT_CONVERTS
from lorafit.cli.train import closing_message
from lorafit.errors import InputError
from lorafit.models.weights import base_tensors
from lorafit.runs.events import Finished
from lorafit.runs.formats import upgrade_config
from lorafit.runs.score import Result
from lorafit.sampling.protocol import Request
from lorafit.sampling.transformers_sampler import TransformersSampler
from lorafit.sampling.weights import WeightSource
from tests.adapters.test_export import ADAPTER, CONFIG, assert_gives, export, save_step
from tests.models import save_tiny_model
from tests.published import PUBLISHED, published_model, save_mxfp4, save_published
from tests.reference import make_trainer, mean_loss, random_adapter, random_batch, reference_logprobs

FORMS = {
    "expert_rank_rslora": {"expert_rank": 3, "rslora": True},
    "only_up": {"target_modules": ["experts.*.up_proj"]},
    "one_layer": {"target_modules": ["layers.1"]},
    "no_experts": {"exclude_modules": ["experts"]},
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return cache(lambda family: save_published(tmp_path_factory.mktemp(family), family))


def as_the_readme_says(folder):
    auto = re.search(r"model = (\w+)\.from_pretrained", (folder / "README.md").read_text())[1]
    return getattr(peft, auto).from_pretrained(folder)


def assert_peft_gives(folder, base, expected, batch=None):
    """On the published class and as the README says, with no tensor missing or left over."""
    values = sum(tensor.count_nonzero() for tensor in load_file(folder / ADAPTER).values())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|[Uu]nexpected)")
        models = peft.PeftModel.from_pretrained(published_model(base), folder), as_the_readme_says(folder)
    for model in models:
        assert sum(weight.count_nonzero() for name, weight in model.named_parameters() if "lora_" in name) == values
        assert_gives(model.cpu(), expected, batch=batch)


def trainer_on(world, base, **sections):
    trainer = make_trainer(world, base, **sections)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return trainer


def assert_continues(world, base, adapter, expected):
    trainer = make_trainer(world, base, backend="fsdp2", lora={"from_adapter": str(adapter)})
    torch.testing.assert_close(trainer.logprobs(random_batch()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "fsdp2") for family in PUBLISHED),
        *((family, "megatron") for family in PUBLISHED if "gemma" not in family),
    ],
)
def test_peft_and_a_merge_give_the_trainers_logprobs(world, published, tmp_path, caplog, family, backend):
    base = published(family)
    expected = save_step(world, base, tmp_path / "run", backend=backend)
    assert "can take no adapter" not in caplog.text
    assert ("one example at a time" in caplog.text) == (backend == "fsdp2" and family.startswith("qwen"))
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_peft_gives(tmp_path / "adapter", base, expected)
    export(tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    assert dict(base_tensors(tmp_path / "merged")).keys() == dict(base_tensors(base)).keys()
    assert_gives(published_model(tmp_path / "merged"), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_every_form_of_stacked_experts_is_exported_and_continued(world, published, tmp_path, family, form):
    expected = save_step(world, published(family), tmp_path / "run", backend="fsdp2", lora=FORMS[form])
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_peft_gives(tmp_path / "adapter", published(family), expected)
    assert_continues(world, published(family), tmp_path / "adapter", expected)


@pytest.mark.parametrize("family", ["gemma4", "gemma4_edge", "gpt_oss"])
def test_the_gradient_under_recompute_is_pefts(world, published, tmp_path, family):
    save_step(world, published(family), tmp_path / "run", backend="fsdp2")
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(published_model(published(family)), tmp_path / "adapter", is_trainable=True)
    loss = -reference_logprobs(model, random_batch()).mean()
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]).norm()
    sections = {"lora": {"from_adapter": str(tmp_path / "adapter")}, "recompute": {"granularity": "full"}}
    trainer = make_trainer(world, published(family), backend="fsdp2", **sections)
    trainer.forward_backward(random_batch(), mean_loss)
    result = trainer.step(1e-3)
    assert [result.loss, result.grad_norm] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("gemma4", {"target_modules": [], "target_parameters": ["experts.down_proj"], "use_rslora": True}),
        ("qwen3_next", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),  # gate_up gets twice the rank
        ("gemma3", {}),  # its vision tower has a q_proj too
    ],
)
def test_pefts_own_files_are_continued(world, published, tmp_path, family, settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]} | settings)
    model = peft.get_peft_model(published_model(published(family)), config).requires_grad_(False)
    for weight in (weight for name, weight in model.named_parameters() if "lora_" in name):
        weight.normal_(0, 0.1)
    model.save_pretrained(tmp_path)
    assert_continues(world, published(family), tmp_path, reference_logprobs(model, random_batch()))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "phimoe"])
def test_where_no_file_serves_both_readers_each_gets_its_own(world, published, tmp_path, family):
    base = published(family) if family in PUBLISHED else save_tiny_model(tmp_path / "base", family, num_local_experts=4)
    expected = save_step(world, base, tmp_path / "run", backend="fsdp2")
    for reader in ("peft", "vllm"):
        export(tmp_path / "run", "--output", tmp_path / reader, "--for", reader)
        assert_continues(world, base, tmp_path / reader, expected)
    assert_peft_gives(tmp_path / "peft", base, expected)
    assert "--for vllm" in (tmp_path / "peft/README.md").read_text()
    assert "from peft" not in (tmp_path / "vllm/README.md").read_text()
    assert any(".experts.3." in key for key in load_file(tmp_path / "vllm" / ADAPTER))
    *_, write, serve = closing_message(
        CONFIG, Finished(tmp_path / "run/adapter", Result(step=1, last_step=1), None, 8, False, False)
    ).splitlines()
    assert write.split()[-4:] == ["--for", "vllm", "--output", serve.partition("run=")[2]]


def test_dora_is_refused_on_stacked_experts_but_a_stored_run_that_left_them_out_opens(world, published):
    with pytest.raises(InputError, match=r"Add lora.exclude_modules=\[experts\]"):
        make_trainer(world, published("gpt_oss"), backend="fsdp2", lora={"dora": True})
    stored = upgrade_config({"model": {"path": str(published("gpt_oss"))}, "lora": {"dora": True}})
    spec = make_trainer(world, published("gpt_oss"), backend="fsdp2", lora=stored["lora"]).spec
    assert spec.dora and not spec.expert_rank
    assert upgrade_config(stored) == stored


def test_the_adapter_that_eval_writes_is_read_back_with_its_shared_as(world, published, tmp_path):
    spec = make_trainer(world, published("gpt_oss"), backend="fsdp2").spec
    write_adapter(tmp_path, spec, random_adapter(spec).items(), base_model="tiny")
    assert make_trainer(world, published("gpt_oss"), lora={"from_adapter": str(tmp_path)}).spec == spec


def test_peft_converts_the_families_that_we_leave_to_it():
    from peft.utils.transformers_weight_conversion import _MODEL_TO_CONVERSION_PATTERN as patterns
    from transformers import CONFIG_MAPPING

    absent = {"kimi_k2"} if "sarvam_mla" in CONFIG_MAPPING else {"kimi_k2", "sarvam_mla"}  # transformers 5.17 lacks it
    assert {patterns.get(family) for family in PEFT_CONVERTS - absent} == {"mixtral", "qwen2_moe"}


def test_mxfp4_trains_as_transformers_expands_it_and_merges_to_bf16(world, tmp_path):
    packed, expanded = save_mxfp4(tmp_path)
    expected = save_step(world, packed, tmp_path / "run", backend="fsdp2")
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_gives(peft.PeftModel.from_pretrained(published_model(expanded), tmp_path / "adapter"), expected)
    export(tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    exact = peft.PeftModel.from_pretrained(published_model(expanded), tmp_path / "adapter").merge_and_unload()
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert {tensor.dtype for tensor in merged.values() if tensor.ndim == 3} == {torch.bfloat16}
    torch.testing.assert_close(merged, dict(exact.state_dict()), check_dtype=False, rtol=2**-7, atol=1e-6)
    trainer = trainer_on(world, packed)
    trainer.load_adapter(random_adapter(trainer.spec, seed=1).items())
    assert_gives(synced(world, trainer, packed, "adapter").model, expected)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_experts_trained_in_nf4_are_merged_as_it_rounds_them(world, tmp_path, family):
    pytest.importorskip("bitsandbytes")
    base = save_published(tmp_path / "base", family, moe_intermediate_size=64)
    expected = save_step(world, base, tmp_path / "run", model={"quantize_experts": True})
    export(tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    assert_gives(published_model(tmp_path / "merged"), expected)


def synced(world, trainer, base, extent):
    sampler = TransformersSampler(trainer.base.plan, world, base)
    sampler.needs, source = extent, WeightSource(trainer.base.plan, world)
    for version in "12":  # the second must not be added to the first
        sampler.sync(trainer.spec, source.parts(trainer.base, trainer.adapter, extent), version)
        sampler.submit(0, version, [Request([5, 6], 1, 1, seed=0)])[0].result()  # which puts that version to use
    return sampler


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "gemma4"])
def test_both_kinds_of_sync_give_a_sampler_the_policy(world, published, family):
    base = published(family)
    trainer = trainer_on(world, base, lora={"exclude_modules": ["layers.0.gate_proj"]})
    for extent in ("adapter", "modules"):
        assert_gives(synced(world, trainer, base, extent).model, trainer.logprobs(random_batch()))
    expected = dict(merged_tensors(base_tensors(base), trainer.spec, trainer.adapter_state()))
    parts = WeightSource(trainer.base.plan, world).parts(trainer.base, trainer.adapter, "model")
    torch.testing.assert_close(dict(item for part in parts for item in part), expected, check_device=False)


def test_a_text_model_that_kept_the_wrappers_names_is_exported_under_its_own(world, published, tmp_path):
    base = shutil.copytree(published("qwen3_5"), tmp_path / "base")
    text = json.loads((base / "config.json").read_text())["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    (base / "config.json").write_text(json.dumps(text))
    expected = save_step(world, base, tmp_path / "run", backend="fsdp2")
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_peft_gives(tmp_path / "adapter", base, expected)
