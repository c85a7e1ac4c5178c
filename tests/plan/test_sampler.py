"""What the plan counts for vLLM. tests/sampling/test_gpu_routes.py holds a delta net's state to vLLM's own sum."""

import pytest

from lorafit.plan.gpus import GIB
from lorafit.plan.memory import VLLM_WORKING, sampling_phase, vllm_sequence_limit
from lorafit.plan.sampler import key_bytes, least_cache_bytes, state_bytes, weight_bytes
from tests.plan.shapes import plan_for, problems_of, variant

GRPO = "task=grpo grpo.reward=gsm8k"
MIB = 2**20


def test_vllm_keeps_mxfp4_experts_and_transformers_expands_them():
    vllm = plan_for("gpt-oss-20b", GRPO, gpu="H200")
    expanding = plan_for("gpt-oss-20b", f"{GRPO} rollout.engine=transformers", gpu="H200")
    published = 13.76e9  # the checkpoint's bytes, to which vLLM adds its padding
    assert published < weight_bytes(vllm, vllm.shape) < 1.1 * published
    assert weight_bytes(expanding, vllm.shape) == pytest.approx(2 * 20.9e9, rel=0.01)
    assert (vllm.merge_lora, expanding.merge_lora) == (False, True)


def test_vllm_keeps_an_fp8_checkpoint_in_fp8(tmp_path):
    folder = variant(tmp_path, "Qwen3-8B", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    plan = plan_for(folder, GRPO, gpu="H100")
    assert weight_bytes(plan, plan.shape) == pytest.approx(9.44e9, rel=0.01)  # the published checkpoint's bytes
    assert sampling_phase(plan).rows["sampler"] < 10 + VLLM_WORKING


def test_a_sliding_window_bounds_the_cache():
    plan = plan_for("gpt-oss-20b", GRPO, gpu="H100")
    assert key_bytes(plan, plan.shape, 8192) == 12 * (8192 + 128) * 2 * 8 * 64 * 2


@pytest.mark.parametrize(
    ("model", "words", "gpu"),
    [
        ("Qwen3.5-27B", "", "H100"),
        ("Qwen3.5-27B", "", "H200"),
        ("Qwen3.5-27B", "--nproc 4", "L40S"),
        ("Qwen3.5-35B-A3B", "--nproc 8", "H100"),
    ],
)
def test_vllm_is_given_no_more_sequences_than_its_cache_has_states_for(model, words, gpu):
    plan = plan_for(model, f"{GRPO} {words}", gpu=gpu)
    state = {"Qwen3.5-27B": 147, "Qwen3.5-35B-A3B": 61.4}[model] * MIB / plan.rollout_tensor
    assert state_bytes(plan, plan.shape) == pytest.approx(state, rel=0.01)
    assert least_cache_bytes(plan, plan.shape) > 2 * state
    assert 8 <= vllm_sequence_limit(plan) <= sampling_phase(plan).rows["kv_cache"] * GIB / state


def test_only_a_recurrent_model_gets_a_limit_whatever_its_family(tmp_path):
    assert vllm_sequence_limit(plan_for("Qwen3-8B", GRPO, gpu="H100")) is None
    hybrid = variant(tmp_path, "Qwen3-8B", model_type="falcon_h1", mamba_d_state=256)
    assert vllm_sequence_limit(plan_for(hybrid, GRPO, gpu="H100")) < 256


def test_a_stated_limit_that_vllm_would_refuse_is_refused_first():
    words = f"{GRPO} rollout.vllm_args.max_num_seqs="
    assert "blocks of recurrent state" in problems_of("Qwen3.5-27B", f"{words}1024", gpu="H100")[0]
    assert plan_for("Qwen3.5-27B", f"{words}64", gpu="H100")
