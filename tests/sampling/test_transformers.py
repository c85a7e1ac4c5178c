"""The transformers sampler."""

import json
from dataclasses import replace

import pytest
import torch

from lorafit.errors import InputError, RunError
from lorafit.rl.built_in import exact_match
from lorafit.rl.dialogue import completion_texts
from lorafit.sampling import transformers_sampler
from lorafit.sampling.protocol import Request
from lorafit.sampling.weights import WeightSource
from tests.commands import read_metrics, train_here
from tests.engines import plan_for
from tests.grpo import (
    KL_LIMIT,
    REQUESTS,
    check_endings,
    check_follows_updates,
    make_project,
    open_policy,
    rollout_kl,
    sample,
)
from tests.published import save_mxfp4
from tests.sampling.checks import check_greedy, check_special_stop_string, check_top_k_and_top_p
from tests.tokenizer import tiny_tokenizer

CASES = {
    "merged": ("qwen3", []),
    "adapter": ("llama2", ["rollout.merge_lora=false", "lora.rslora=true", "lora.type=fused"]),
    "dora": ("llama3", ["lora.dora=true"]),
    "window": ("mistral", []),
    "experts": ("qwen3_moe", []),
    "renamed_experts": ("mixtral", ["lora.target_modules=[w3, w2]"]),
    "fsdp2": ("phi3", ["backend=fsdp2", "rollout.merge_lora=false"]),
    # The sampler must have the quantised base, even of the projections that have no adapter.
    "nf4_merged": ("qwen3", ["model.quantize=nf4", "lora.target_modules=[q_proj, up_proj]"]),
    "nf4_adapter": ("qwen3", ["model.quantize=nf4", "rollout.merge_lora=false", "backend=fsdp2"]),
    "nf4_experts": ("qwen3_moe", ["model.quantize_experts=true", "rollout.merge_lora=false"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_sampler_follows_large_updates_and_leaves_the_base_alone(world, tiny, tmp_path, case):
    family, settings = CASES[case]
    recipe = make_project(tmp_path, tiny(family))
    with open_policy(world, plan_for(recipe, tmp_path, "data.max_length=400", *settings)) as policy:
        check_follows_updates(policy)
    assert (tmp_path / "model/model.safetensors").read_bytes() == (tiny(family) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("words", [[], ["model.quantize=nf4", "lora.target_modules=[v_proj, up_proj]"]])
def test_merged_weights_go_into_the_expanded_experts_of_an_mxfp4_checkpoint(world, tmp_path, words):
    recipe = make_project(tmp_path, save_mxfp4(tmp_path)[0])
    with open_policy(world, plan_for(recipe, tmp_path, "data.max_length=400", *words)) as policy:
        check_follows_updates(policy)


def test_the_sync_check_is_as_tight_for_a_quantised_base(world, recipe, tmp_path, monkeypatch):
    settings = ["model.quantize=nf4", "rollout.merge_lora=false", "train.steps=1"]
    assert read_metrics(train_here(world, recipe, tmp_path / "sound", *settings))[0]["rollout_kl"] < KL_LIMIT

    def half_of_it(_source, _trainer, adapter, _extent):
        yield [(name, tensor / 2 if "lora_B" in name else tensor) for name, tensor in adapter.tensors()]

    monkeypatch.setattr(WeightSource, "parts", half_of_it)
    with pytest.raises(RunError, match="does not serve the policy being trained"):
        train_here(world, recipe, tmp_path / "faulty", *settings)


@pytest.fixture(scope="module")
def policy(world, recipe):
    with open_policy(world, plan_for(recipe, recipe.parent / "unused", "data.max_length=400")) as policy:
        yield policy


def test_completions_end_where_they_should(policy):
    check_endings(policy, policy.engine.tokenizer, "e")


def test_a_special_token_is_a_stop_string_too(policy):
    check_special_stop_string(policy)


def test_greedy_decoding_is_that_of_generate(policy, recipe):
    check_greedy(policy.engine.base, recipe.parent / "model")


def test_top_k_and_top_p_keep_what_transformers_keeps(policy, recipe):
    check_top_k_and_top_p(policy.engine.base, recipe.parent / "model")


@pytest.mark.parametrize("wrong", [{"top_p": 0}, {"top_p": 1.5}, {"top_k": -1}, {"top_k": 0.5}, {"temperature": -1}])
def test_wrong_sampling_options_are_named(policy, wrong):
    with pytest.raises(InputError, match=f"^{min(wrong)}: give"):
        policy.adapter.sample([[1, 20]], **wrong)


def test_it_stops_at_every_eos_of_the_generation_config_as_generate_does(world, tiny, tmp_path):
    recipe, ends = make_project(tmp_path, tiny("qwen3")), [2, *range(10, 30)]
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    with open_policy(world, plan_for(recipe, tmp_path)) as policy:
        [group] = sample(policy, [Request([1, 40], 32, 12, seed=0)])
    assert not {token for completion in group for token in completion.tokens[:-1]} & {*ends}
    assert all(completion.truncated == (completion.tokens[-1] not in ends) for completion in group)


def test_a_prompt_is_read_once_for_all_its_groups(policy):
    read, requests = [], [Request([1, *range(10, 49)], 4, 3, seed) for seed in (0, 1)]
    with policy.rank.sampler.model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel())):
        groups = sample(policy, requests)
    assert sum(read) == len(requests[0].tokens) + sum(len(each.tokens) - 1 for group in groups for each in group)
    assert rollout_kl(policy, groups, requests, 1.0) < KL_LIMIT


def test_requests_of_one_batch_keep_their_own_temperatures(policy):
    requests = [replace(REQUESTS[1], temperature=temperature) for temperature in (0.5, 1.5)]
    for request, group in zip(requests, sample(policy, requests), strict=True):
        assert rollout_kl(policy, [group], [request], request.temperature) < KL_LIMIT


def test_rewards_see_special_tags_but_not_the_end_of_the_turn():
    tokenizer = tiny_tokenizer(special=["</think>"])
    tokens = tokenizer.encode("no</think><unk>4<turn></s>", add_special_tokens=False)
    [text] = completion_texts(tokenizer, [tokens], stop_ids=[2, 3], stop_strings=[])
    assert (text, exact_match(text, 4)) == ("no</think>4", 1)
    assert completion_texts(tokenizer, [tokens[:4]], [2], stop_strings=["<unk>"]) == ["no</think><unk>"]


def test_samples_depend_on_their_seed_and_not_on_the_batch(policy, monkeypatch):
    def tokens(requests):
        return [[completion.tokens for completion in group] for group in sample(policy, requests)]

    together = tokens(REQUESTS)
    monkeypatch.setattr(transformers_sampler, "SEQUENCES_AT_ONCE", 1)
    assert tokens(REQUESTS) == together
    assert tokens([replace(REQUESTS[2], seed=99)]) != together[2:]


def test_tokens_are_drawn_as_often_as_their_logprobs_say(policy):
    [group] = sample(policy, [Request([1, 50], 20_000, 1, seed=0, temperature=0.7)])
    counts = torch.bincount(torch.tensor([completion.tokens[0] for completion in group]))
    stated = {completion.tokens[0]: completion.logprobs[0] for completion in group}
    expected = len(group) * torch.tensor(list(stated.values())).exp()
    chi_square = ((counts[list(stated)] - expected).square() / expected).sum()
    assert len(stated) > 90
    assert chi_square < 150  # the 99.9th percentile for 100 degrees of freedom
