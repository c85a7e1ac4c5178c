"""What `auto` chooses by memory, and what is suggested when nothing it may choose fits."""

import json
import re
from itertools import pairwise

import pytest

from lorafit.adapters.peft import write_adapter
from lorafit.plan.memory import estimate, training_phase
from lorafit.plan.report import memory_advice
from lorafit.plan.search import leaner_plan
from lorafit.plan.speed import StepTime, Workload
from tests.plan.shapes import plan_for, problems_of, validate
from tests.reference import random_adapter

LONG = "data.max_length=16384"
GRPO = "task=grpo grpo.reward=gsm8k rollout.engine=vllm"


def suggestions(message):
    return re.findall(r"^With (.*) it trains in", message, re.MULTILINE)


def test_long_context_on_a_small_gpu_needs_recompute():
    refused = validate("Qwen2.5-7B", LONG, "recompute.granularity=none", "--gpu-memory", 32)
    assert refused.exit_code == 2
    assert suggestions(refused.output)[0] == "recompute.granularity=auto"
    accepted = validate("Qwen2.5-7B", LONG, "--gpu-memory", 32)
    assert accepted.exit_code == 0
    for row in ("base weights", "adapter and optimizer", "activations", "log-prob chunk", "reserve", "left of 32"):
        assert re.search(rf"{row}.* \d+\.\d\d", accepted.output)
    assert validate("Qwen2.5-32B", LONG, "--gpu-memory", 24).exit_code == 2


def test_the_record_has_the_choice_and_the_config_keeps_auto():
    report = json.loads(validate("Qwen2.5-7B", LONG, "--gpu-memory", 32, "--json").output)
    assert report["config"]["recompute"]["granularity"] == "auto"
    assert report["plan"]["recompute"]["granularity"] == "full"
    *rows, total, left = report["plan"]["memory_gib"]["training"].values()
    assert sum(rows) == pytest.approx(total, abs=1e-4)
    assert total + left == pytest.approx(32)


def test_the_base_has_no_gradients_or_moments():
    rows = training_phase(plan_for("Qwen2.5-7B", gpu_memory=80)).rows
    assert rows["base_weights"] == pytest.approx(7.62e9 * 2 / 2**30, rel=0.02)
    trained = 40_370_176 * 16 / 2**30  # PEFT's count at rank 16
    assert trained < rows["adapter_and_optimizer"] < 1.5 * trained  # with the padded working copy


def test_a_continued_adapter_is_also_kept_frozen_where_the_loss_has_a_reference(tmp_path):
    spec = plan_for("SmolLM2-135M").spec
    tensors = random_adapter(spec)
    write_adapter(tmp_path, spec, tensors.items(), base_model="any")

    def held(words):
        plan = plan_for("SmolLM2-135M", f"lora.from_adapter={tmp_path} {words}", gpu_memory=80)
        return training_phase(plan).rows["adapter_and_optimizer"] * 2**30

    assert held("task=dpo") == held(f"{GRPO} grpo.kl_coef=0.1") > held("") + sum(x.nbytes for x in tensors.values())
    assert held(f"{GRPO} grpo.kl_coef=0") == held("")


def test_memory_is_linear_in_length():
    words = "recompute.granularity=full data.max_length="
    totals = [training_phase(plan_for("Qwen2.5-7B", f"{words}{n * 16384}", 1, 800)).total for n in (1, 2, 3)]
    assert totals[2] - totals[1] == pytest.approx(totals[1] - totals[0])


def test_auto_recomputes_more_as_the_gpu_shrinks():
    chosen = [plan_for("Qwen2.5-7B", LONG, gpu_memory=gib).recompute for gib in (141, 48, 32, 24.5)]
    assert [(each.granularity, each.method) for each in chosen] == [
        ("none", None),
        ("selective", None),
        ("full", "block"),
        ("full", "uniform"),
    ]


def test_auto_recomputes_as_few_layers_as_will_do():
    layers = plan_for("Qwen2.5-7B", LONG, gpu_memory=32).recompute.num_layers
    words = f"{LONG} recompute.granularity=full recompute.method=block recompute.num_layers={layers - 1}"
    assert training_phase(plan_for("Qwen2.5-7B", words, gpu_memory=32, check_memory=False)).left < 0.05 * 32


@pytest.mark.parametrize("gib", range(26, 70, 4))
def test_auto_leaves_headroom_for_the_estimates_error(gib):
    assert training_phase(plan_for("Qwen2.5-7B", LONG, gpu_memory=gib)).left >= 0.05 * gib


def test_micro_batches_grow_into_spare_memory_but_never_cost_recompute():
    plans = [plan_for("Qwen3-8B", "data.max_length=1024", gpu_memory=gib) for gib in (25, 40, 80)]
    assert {plan.recompute.granularity for plan in plans} == {"none"}
    assert plans[0].micro_batch_tokens == 1024
    assert all(small.micro_batch_tokens < large.micro_batch_tokens for small, large in pairwise(plans))
    assert plan_for("Qwen3-0.6B", "train.micro_batch_tokens=300", gpu_memory=80).micro_batch_tokens == 300


@pytest.mark.parametrize(("model", "gpu"), [("SmolLM2-135M", "H200"), ("Qwen3-0.6B", "B200"), ("Qwen3-8B", "H100")])
def test_micro_batches_grow_until_the_device_sets_the_pace(model, gpu):
    plan = plan_for(model, "data.max_length=256 train.batch_size=4096", gpu=gpu)
    step = StepTime(plan, plan.shape, Workload.full_length(plan))
    assert step.device > step.host


def test_micro_batches_stop_growing_once_it_gains_nothing():
    slow, fast = (plan_for("Qwen3-0.6B", "data.max_length=1024", gpu_memory=500, gpu=gpu) for gpu in ("A10G", "H100"))
    assert 4 * slow.micro_batch_tokens <= fast.micro_batch_tokens


def test_a_micro_batch_grows_to_a_ranks_share_of_the_step_and_no_further():
    assert plan_for("Qwen3-0.6B", "data.max_length=1024 train.batch_size=6", 2, 80).micro_batch_tokens == 3072


def test_the_base_leaves_the_gpu_only_when_the_sampler_needs_the_room():
    roomy, tight = (plan_for("Qwen3-8B", GRPO, gpu_memory=gib) for gib in (80, 32))
    assert (roomy.offload_base, tight.offload_base) == (False, True)
    assert [estimate(plan)[1].rows["base_weights"] > 0 for plan in (roomy, tight)] == [True, False]
    assert re.search(
        r"training +sampling(.|\n)*KV cache", validate("Qwen3-8B", *GRPO.split(), "--gpu-memory", 80).output
    )


def test_an_outside_server_takes_no_memory_of_ours():
    plan = plan_for("Qwen3-8B", f"{GRPO} rollout.colocate=false rollout.server_url=http://127.0.0.1:9", gpu_memory=80)
    assert [phase.name for phase in estimate(plan)] == ["training"]


@pytest.mark.parametrize(
    ("model", "words", "gib", "expected"),
    [
        ("Qwen2.5-32B", LONG, 60, ["--nproc 2", "model.quantize=nf4"]),
        ("Qwen2.5-32B", f"{LONG} parallel.tensor=1 --nproc 8", 40, ["parallel.", "model.quantize=nf4"]),
        ("Qwen2.5-32B", "backend=fsdp2", 40, ["--nproc", "model.quantize=nf4"]),
        ("Qwen3-30B-A3B", "parallel.expert=1 --nproc 8", 40, ["parallel.expert=", "model.quantize_experts=true"]),
        ("DeepSeek-V3", "", 80, ["--nproc 8 --nnodes 4"]),
        ("Qwen3-8B", "train.micro_batch_tokens=2097152", 40, ["train.micro_batch_tokens=auto"]),
        ("Qwen3-8B", "recompute.granularity=selective recompute.modules=[core_attn]", 24, ["modules=null", "length="]),
        ("Qwen3-8B", "data.max_length=1000000", 24, ["--nproc", "data.max_length="]),
        ("Qwen3-8B", f"{GRPO} data.max_length=40960 rollout.max_new_tokens=40000", 23, ["--nproc", "max_new_tokens="]),
        ("DeepSeek-V2-Lite", "backend=fsdp2", 20, ["--nproc"]),
        ("Qwen3-8B", f"{GRPO} rollout.offload_base=false", 32, ["rollout.offload_base=auto"]),
        ("Qwen3-8B", f"{GRPO} rollout.vllm_args.gpu_memory_utilization=0.1", 80, ["gpu_memory_utilization=null"]),
        ("Qwen2.5-32B", f"{GRPO} parallel.tensor=4 rollout.tensor=1 --nproc 4", 48, ["rollout.tensor="]),
        ("Qwen2.5-32B", f"{GRPO} rollout.colocate=false parallel.tensor=2 --nproc 2", 48, ["rollout.tensor=2"]),
    ],
)
def test_what_cannot_fit_is_refused_with_settings_that_do(model, words, gib, expected):
    (problem,) = problems_of(model, words, gpu_memory=gib)
    found = suggestions(problem)
    assert len(found) == len(expected), problem
    for suggestion, word in zip(found, expected, strict=True):
        assert word in suggestion
        assert all(phase.fits() for phase in estimate(plan_for(model, f"{words} {suggestion}", gpu_memory=gib)))


def test_the_length_that_a_refusal_names_is_about_the_longest_that_fits():
    (problem,) = problems_of("Qwen3-8B", "data.max_length=1000000", gpu="RTX4090")
    length = int(suggestions(problem)[-1].removeprefix("data.max_length="))
    plans = [plan_for("Qwen3-8B", f"data.max_length={n}", gpu="RTX4090") for n in (length, length + 256)]
    assert training_phase(plans[0]).left >= 0.05 * 23.5 > training_phase(plans[1]).left
    assert "Longer rows are then cut" in problem


def test_the_check_can_be_overridden_and_then_warns():
    plan = plan_for("Qwen2.5-32B", LONG, gpu_memory=24, check_memory=False)
    assert (plan.recompute.method, plan.micro_batch_tokens) == ("uniform", 16384)
    assert plan.warnings[-1].startswith("Memory: training needs")


def test_a_rough_estimate_refuses_only_what_is_beyond_its_error():
    plan = plan_for("DeepSeek-V2-Lite", "backend=fsdp2", gpu_memory=32)
    assert plan.recompute.granularity == "full"
    assert ["rough" in warning for warning in plan.warnings] == [True, False]
    assert "may not fit" in validate("DeepSeek-V2-Lite", "backend=fsdp2", "--gpu-memory", 32).stdout.splitlines()[-1]
    assert problems_of("DeepSeek-V2-Lite", "backend=fsdp2", gpu_memory=16)[0].startswith("Memory: training needs")


def test_a_restart_frees_a_tenth_of_the_gpu_until_nothing_is_left_to_give():
    plans = [plan_for("Qwen3-8B", gpu_memory=80)]
    while leaner := leaner_plan(plans[-1]):
        plans.append(leaner)
    totals = [training_phase(plan).total for plan in plans]
    assert len(plans) > 2
    assert all(before - after >= 8 for before, after in pairwise(totals[:-1]))
    assert (plans[-1].recompute.method, plans[-1].micro_batch_tokens) == ("uniform", 2048)


def test_stated_settings_are_not_changed_by_a_restart_but_advised_on():
    plan = plan_for("Qwen3-8B", "recompute.granularity=none train.micro_batch_tokens=2048", gpu_memory=32)
    assert leaner_plan(plan) is None
    (suggestion,) = suggestions(memory_advice(plan))
    assert suggestion.startswith("recompute.granularity=")


def test_a_smaller_adapter_is_suggested_where_nothing_else_fits_the_same_card():
    words = ["Qwen3-30B-A3B", "model.quantize=nf4", "--gpu", "RTX4090"]
    remedy = next(each for each in suggestions(validate(*words).output) if "lora." in each)
    assert remedy == "model.quantize_experts=true lora.expert_rank=4"
    assert validate(*words, *remedy.split()).exit_code == 0
