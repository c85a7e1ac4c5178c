"""Planning for a card by its name: what it refuses, and what is said to be assumed."""

import json
import re

import pytest

from lorafit.plan import requirements
from lorafit.plan.gpus import CARDS, find_card, launch_flags
from tests.plan.shapes import plan_for, problems_of, validate, variant


def report(model, *words):
    return json.loads(validate(model, "--json", *words).stdout)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        *((card.name.lower(), card.name) for card in CARDS),
        ("Tesla T4", "T4"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("4090", "RTX4090"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100_sxm", "H100"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA L40", None),
        ("", None),
    ],
)
def test_a_card_is_found_by_the_names_that_drivers_and_people_give_it(written, name):
    assert getattr(find_card(written), "name", None) == name


def test_an_unknown_card_lists_the_known_ones():
    result = validate("Qwen3-0.6B", "--gpu", "8xH100")
    assert result.exit_code == 2 and "T4, L4" in result.stderr and "--nproc" in result.stderr


def test_a_stated_size_replaces_the_cards_own():
    plan = report("Qwen3-0.6B", "--gpu", "A100", "--gpu-memory", 20)["plan"]
    assert (plan["gpu"], plan["capability"], plan["gpu_memory_gib"], plan["kernels"]) == ("A100", 80, 20, None)


def test_before_ampere_auto_is_float32_and_bfloat16_is_refused():
    plan = plan_for("Qwen3-0.6B", gpu="T4")
    assert plan.dtype == "float32" and "no bfloat16" in plan.warnings[0]
    assert re.match("model.dtype: .*sm_75", problems_of("Qwen3-0.6B", "model.dtype=bfloat16", gpu="T4")[0])
    assert plan_for("Qwen3-0.6B", gpu="A100").dtype == "bfloat16"


def test_fp8_is_refused_before_ada():
    errors = {card.name: report("Qwen3-0.6B", "model.quantize=fp8", "--gpu", card.name)["errors"] for card in CARDS}
    assert {name for name, problems in errors.items() if problems} == {"T4", "A10G", "A100", "A100-40GB"}
    assert re.match("model.quantize: .*sm_89.*A100 is sm_80", errors["A100"][0])


def test_experts_without_a_grouped_product_are_warned_of():
    slow, fast = (plan_for("Mixtral-8x7B", "parallel.expert=8", 8, 80, gpu=gpu).warnings for gpu in ("T4", "H100"))
    assert "one at a time" in slow[-1] and not fast


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors", "mxfp4", "fp8"])
def test_a_quantised_checkpoint_that_cannot_be_read_is_refused(tmp_path, backend, method):
    folder = variant(tmp_path, "Qwen3-0.6B", quantization_config={"quant_method": method})
    (problem,) = problems_of(folder, f"backend={backend}")
    assert method in problem and "model.quantize=nf4" in problem


def test_a_rough_estimate_is_trusted_less_where_the_mlp_may_not_be_gated(tmp_path):
    words = ("backend=fsdp2", 1, 12)
    assert "Memory:" in problems_of(variant(tmp_path, "Qwen3-8B", model_type="olmo2"), *words)[0]
    assert (
        "Memory:" in plan_for(variant(tmp_path, "Qwen3-8B", model_type="phi", hidden_act="gelu"), *words).warnings[-1]
    )


def test_a_block_fp8_checkpoint_is_taken(tmp_path):
    folder = variant(tmp_path, "Qwen3-0.6B", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    assert plan_for(folder, "backend=fsdp2").shape


def test_weights_that_are_not_safetensors_are_refused(tmp_path):
    (variant(tmp_path, "Qwen3-0.6B") / "pytorch_model.bin").touch()
    assert "only safetensors" in problems_of(tmp_path)[0]
    (tmp_path / "model.safetensors").touch()
    assert plan_for(tmp_path).shape


def test_a_model_that_transformers_cannot_build_is_refused(tmp_path):
    assert "no causal language" in problems_of(variant(tmp_path, "Qwen3-0.6B", model_type="t5"), "backend=fsdp2")[0]
    variant(tmp_path, "Qwen3-0.6B", model_type="home_made", auto_map={"AutoModelForCausalLM": "model.HomeMade"})
    assert problems_of(tmp_path, "backend=fsdp2")[0].startswith("model.trust_remote_code")
    assert plan_for(tmp_path, "backend=fsdp2 model.trust_remote_code=true").lookalike


def test_the_causal_models_read_from_source_are_those_of_transformers():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    assert requirements.causal_model_types() == set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def test_a_missing_package_is_refused_here_and_assumed_elsewhere(monkeypatch):
    monkeypatch.setattr(requirements, "find_spec", lambda name: None)
    assert "lorafit[qlora]" in problems_of("Qwen3-0.6B", "model.quantize=nf4")[0]
    assert "lorafit[qlora]" in str(report("Qwen3-0.6B", "model.quantize=nf4", "--gpu", "L4")["assumed"])


def test_a_size_alone_says_what_it_takes_the_card_for():
    assert re.search("assumed +The GPU runs bfloat16 and FP8", validate("Qwen3-0.6B", "--gpu-memory", 80).stdout)
    assert not any("bfloat16" in line for line in report("Qwen3-0.6B", "--gpu", "H100")["assumed"])


def test_gpus_of_vllms_own_are_counted_with_the_trainers():
    words = ("grpo.reward=gsm8k", "rollout.colocate=false", "rollout.gpus=4", "--gpu=H100", "--nproc=8")
    found = report("Qwen3-8B", *words)
    assert "the job needs 12 GPUs" in found["sampler"]
    assert re.search("Node 0 has 12 GPUs.*give --nproc 4", str(found["assumed"]))


def test_nproc_counts_a_node_as_in_a_run_and_alone_the_whole_job():
    whole, by_node = (
        report("Qwen3-8B", "--gpu=H100", *words) for words in (["--nproc=16"], ["--nproc=8", "--nnodes=2"])
    )
    assert whole["plan"] == by_node["plan"] and whole["plan"]["layout"]["ranks"] == 16
    (advice,) = set(whole["assumed"]) - set(by_node["assumed"])
    assert "--nproc 8 --nnodes 2" in advice
    assert [launch_flags(ranks) for ranks in (4, 12)] == ["--nproc 4", "--nproc 6 --nnodes 2"]
