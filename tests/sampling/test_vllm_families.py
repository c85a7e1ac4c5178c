"""Real vLLM serves the policy of each published family that its CPU build can run."""

import pytest

from tests.engines import plan_for
from tests.grpo import BF16_KL_LIMIT, VLLM_DTYPE, VLLM_KL_LIMIT, check_follows_updates, make_project, open_policy
from tests.published import save_published

pytestmark = pytest.mark.vllm


# That build cannot update a model with experts, and runs a delta net in bf16 alone.
@pytest.mark.parametrize(
    ("family", "dtype", "limit"),
    [
        ("gemma3", VLLM_DTYPE, VLLM_KL_LIMIT),
        ("gemma4_edge", VLLM_DTYPE, VLLM_KL_LIMIT),
        ("qwen3_5", "bfloat16", BF16_KL_LIMIT),
    ],
)
def test_the_sampler_follows_large_updates(vllm, slow, world, tmp_path, family, dtype, limit):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    delta = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "rope_parameters": rope}
    base = save_published(tmp_path / "base", family, head_dim=32, **delta if family.startswith("qwen") else {})
    settings = ["backend=fsdp2", "rollout.engine=vllm", f"rollout.executable={vllm}", "data.max_length=400"]
    settings += [f"model.dtype={dtype}", "rollout.merge_lora=false"]
    settings.append("rollout.vllm_args={language_model_only: true}")  # the tiny models have no image processor
    with open_policy(world, plan_for(make_project(tmp_path, base), tmp_path / "run", *settings)) as policy:
        check_follows_updates(policy, limit)
