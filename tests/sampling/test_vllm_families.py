"""Real vLLM serves the policy of each published family that its CPU build can run, with the options of a real run."""

import pytest
import torch

from lorafit.sampling.vllm import external_server, managed_server
from tests.engines import plan_for
from tests.grpo import BF16_KL_LIMIT, VLLM_DTYPE, VLLM_KL_LIMIT, check_follows_updates, make_project, open_policy
from tests.models import VOCAB, save_tiny_model
from tests.published import save_published

pytestmark = pytest.mark.vllm

ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "rope_parameters": ROPE}


@pytest.fixture
def follows_updates(vllm, world, tmp_path, monkeypatch, record_property):
    # A stock CPU build cannot update experts. The tests' own can.
    monkeypatch.setattr(managed_server, "_require_updatable", lambda *_: None)

    def check(base, limit, *settings):
        settings = ["rollout.engine=vllm", f"rollout.executable={vllm}", "data.max_length=400", *settings]
        with open_policy(world, plan_for(make_project(tmp_path, base), tmp_path / "run", *settings)) as policy:
            record_property("rollout_kl", check_follows_updates(policy, limit))
            if "rollout.merge_lora=False" in settings and "lora.target_modules=lm_head,embed_tokens" in settings:
                external_server._require_table_layers(*policy.rank.sampler.servers)  # it would pass as a user's own

    return check


def test_merged_experts_reach_vllm(follows_updates, tmp_path):
    """Only the experts have an adapter, so nothing else can account for the updates."""
    base = save_tiny_model(tmp_path / "base", "qwen3_moe", head_dim=32)
    settings = [f"model.dtype={VLLM_DTYPE}", "lora.target_modules=experts"]
    follows_updates(base, VLLM_KL_LIMIT, *settings)


def test_merged_experts_reach_a_vllm_that_reloads_a_layer_at_a_time(follows_updates, tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs a second GPU")
    base = save_tiny_model(tmp_path / "base", "qwen3_moe", head_dim=32)
    settings = [f"model.dtype={VLLM_DTYPE}", "rollout.colocate=false", "lora.target_modules=[up_proj]"]
    # One projection of the experts moves the policy far enough only at a large alpha.
    follows_updates(base, VLLM_KL_LIMIT, *settings, "lora.alpha=96", "model.quantize_experts=true")


def test_vllm_samples_as_far_as_yarn_stretches_the_positions(follows_updates, tmp_path):
    base = save_tiny_model(
        tmp_path / "base", "qwen2", hidden_size=128, max_position_embeddings=64, use_sliding_window=False
    )
    follows_updates(base, VLLM_KL_LIMIT, f"model.dtype={VLLM_DTYPE}")


@pytest.mark.parametrize(("spare", "merges", "colocates"), [(0, True, True), (0, True, False), (4, False, True)])
def test_a_tied_models_head_embedding_and_new_tokens_reach_vllm(follows_updates, tmp_path, spare, merges, colocates):
    """Merged, vLLM gets a head of its own, and more rows."""
    base = save_tiny_model(tmp_path / "base", "qwen3", vocab_size=VOCAB + spare)
    settings = [f"rollout.merge_lora={merges}", f"rollout.colocate={colocates}", "model.new_tokens=[<a>,<b>]"]
    follows_updates(
        base, VLLM_KL_LIMIT, f"model.dtype={VLLM_DTYPE}", "lora.target_modules=lm_head,embed_tokens", *settings
    )


# The CPU build runs a delta net in bf16 alone. These models have a vision tower, but no image processor for it.
@pytest.mark.parametrize(
    ("family", "dtype", "limit", "merges"),
    [
        ("gemma3", VLLM_DTYPE, VLLM_KL_LIMIT, False),
        ("gemma4_edge", VLLM_DTYPE, VLLM_KL_LIMIT, False),
        ("qwen3_5", "bfloat16", BF16_KL_LIMIT, False),
        ("qwen3_5_moe", "bfloat16", BF16_KL_LIMIT, True),  # whose experts are stored stacked
    ],
)
def test_the_sampler_follows_large_updates(follows_updates, tmp_path, family, dtype, limit, merges):
    sizes = {"head_dim": 32} | (DELTA if family.startswith("qwen") else {})
    sizes |= {"moe_intermediate_size": 32, "num_experts_per_tok": 4} if family.endswith("moe") else {}
    base = save_published(tmp_path / "base", family, **sizes)
    follows_updates(base, limit, "backend=fsdp2", f"model.dtype={dtype}", f"rollout.merge_lora={merges}")
