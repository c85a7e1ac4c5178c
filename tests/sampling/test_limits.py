"""vLLM's limits are met before it starts, and it is given room for the adapter that it will get."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from lorafit.api.planning import plan_recipe
from lorafit.config.load import load_config
from lorafit.models.families import read_shape
from lorafit.models.files import read_config
from lorafit.plan import rollout
from lorafit.plan.gpus import find_card
from lorafit.plan.layout import Layout
from lorafit.plan.memory import sampling_phase, vllm_share
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import NONE
from lorafit.plan.rollout import (
    ServedAdapter,
    describe_sampler,
    merges_lora,
    rollout_problems,
    rollout_warnings,
    sampler_backend,
    served_adapter,
)

SHAPES = Path(__file__).parent.parent / "shapes"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_MAX_STOP_STRINGS", raising=False)
    (tmp_path / "rows.jsonl").write_text('{"question": "1+1", "answer": 2}\n')
    (tmp_path / "recipe.yaml").write_text(
        f"model: {{path: {SHAPES / 'Qwen3-0.6B'}}}\ndata: {{train: rows.jsonl}}\n"
        "grpo: {reward: gsm8k}\nrollout: {engine: vllm}\n"
    )
    return lambda *words: load_config(tmp_path / "recipe.yaml", words)


def findings(config, gpu_dtype="bfloat16"):
    """On a CPU, where `gpu_dtype` is None. The plan has no shape, as for a family outside the table."""
    settings, gpu = config.engine_settings(), gpu_dtype and find_card("H100")
    plan = Plan(settings, None, Layout(), gpu_dtype or "float32", NONE, 2048, False, gpu=gpu)
    plan = replace(plan, sampler=sampler_backend(plan))
    plan = replace(plan, merge_lora=merges_lora(plan, {}))
    return SimpleNamespace(problems=[*rollout_problems(plan, {}, None)], warnings=[*rollout_warnings(plan)])


@pytest.mark.parametrize(
    ("refused", "accepted", "message"),
    [
        ("rollout.stop=[a,b,c,d,e]", "rollout.stop=[a,b,c,d]", "rollout.stop: vLLM takes 4"),
        ("rollout.temperature=2.1", "rollout.temperature=2", "rollout.temperature: vLLM samples only"),
        ("rollout.temperature=0.009", "rollout.temperature=0.01", "rollout.temperature: vLLM samples only"),
    ],
)
def test_a_request_that_vllm_would_refuse_or_change_is_refused(config, refused, accepted, message):
    [problem] = findings(config(refused)).problems
    assert problem.startswith(message)
    assert not findings(config(accepted)).problems
    assert not findings(config(refused, "rollout.engine=transformers")).problems


def test_vllms_own_variable_allows_more_stop_strings(config, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_STOP_STRINGS", "5")
    assert not findings(config("rollout.stop=[a,b,c,d,e]")).problems


def test_an_fp32_adapter_is_refused_only_on_a_gpu(config):
    unmerged = config("rollout.merge_lora=false")
    assert "do not take float32" in findings(unmerged, "float32").problems[0]
    assert not findings(unmerged, None).problems + findings(unmerged).problems + findings(config(), "float32").problems


def test_a_continued_adapter_of_an_unknown_family_gets_slots_of_its_own_rank(config, tmp_path):
    def continued(**saved):
        (tmp_path / "adapter_config.json").write_text(json.dumps(saved))
        return config(f"lora.from_adapter={tmp_path}", "rollout.merge_lora=false")

    assert served_adapter(continued(r=64).engine_settings(), None).slot_rank == 64
    mixed = continued(r=16, rank_pattern={r"experts\.\d+\.\w+": 12})
    assert served_adapter(mixed.engine_settings(), None).slot_rank == 32
    assert "does not load DoRA" in findings(continued(r=8, use_dora=True)).problems[0]
    assert "gives no rank" in findings(continued()).problems[0]


def test_stacked_experts_with_an_a_for_each_of_gate_and_up_take_slots_of_twice_their_rank(config):
    plan = plan_recipe(config(f"model.path={SHAPES / 'Qwen3.5-35B-A3B'}", "lora.expert_rank=4"), 1)
    sites = {module: replace(site, a_owner=module) for module, site in plan.spec.sites.items()}
    ranks = [served_adapter(plan.settings, spec).expert_rank for spec in (plan.spec, replace(plan.spec, sites=sites))]
    assert ranks == [4, 8]


def test_expert_slots_follow_the_experts_rank():
    shape = read_shape(read_config(str(SHAPES / "Qwen3-30B-A3B")))
    for expert_rank in (16, 2):
        ranks = {False: 16, True: expert_rank}
        counted = sum((p.in_features + p.out_features) * ranks[p.is_expert] for p in shape.projections())
        assert ServedAdapter(12, expert_rank, dora=False).slot_values(shape) == counted


@pytest.mark.parametrize(
    ("model", "words"), [("Qwen3-0.6B", []), ("Qwen3-8B", []), ("Qwen3-8B", ["rollout.offload_base=true"])]
)
def test_vllm_gets_what_the_idle_trainer_leaves(config, model, words):
    plan = plan_recipe(config(f"model.path={SHAPES / model}", *words), 1, gpu_memory=80)
    assert 0.05 * 80 <= sampling_phase(plan).left < 0.07 * 80
    assert vllm_share(plan) > 0.65


def test_the_plan_counts_adapter_slots_and_obeys_a_stated_share(config):
    def planned(*words):
        return plan_recipe(config(f"model.path={SHAPES / 'Qwen3-30B-A3B'}", *words), 1, gpu_memory=180)

    merged, unmerged = (sampling_phase(planned(f"rollout.merge_lora={merge}")) for merge in ("true", "false"))
    assert unmerged.rows["sampler"] - merged.rows["sampler"] > 1.5
    assert vllm_share(planned("rollout.vllm_args.gpu_memory_utilization=0.4")) == 0.4


def test_a_plan_says_which_sampler_it_is_for_when_vllm_is_missing(config, monkeypatch):
    monkeypatch.setattr(rollout, "vllm_executable", lambda _: None)
    auto = config("rollout.engine=auto")
    assert "vLLM is not installed, so transformers samples" in findings(auto).warnings[0]
    assert describe_sampler(plan_recipe(auto, 1)) == "transformers, as vLLM is not installed here"
    assert "assumed to be installed" in describe_sampler(plan_recipe(auto, 1, gpu="H100"))  # another machine may


def test_a_port_is_warned_of(config):
    assert "can run code as you" in findings(config("rollout.vllm_args.port=8123")).warnings[0]
