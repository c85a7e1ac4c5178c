"""The layout, `rollout.tensor` and `rollout.offload_base` that a run takes where they are not stated."""

import json
import re
from dataclasses import replace

import pytest

from lorafit.api.planning import plan_recipe
from lorafit.config.load import load_config
from lorafit.config.yaml_text import dump_yaml
from lorafit.errors import InputError
from lorafit.plan.gpus import Gpu
from lorafit.plan.layout import AXES, Layout, workable_layouts
from lorafit.plan.memory import training_phase
from lorafit.plan.report import forecast
from lorafit.plan.search import choose, fits, leaner_plan, seconds_a_step
from lorafit.plan.speed import Workload
from tests.plan.shapes import plan_for, problems_of, validate

GRPO = "task=grpo grpo.reward=gsm8k"
LONG_GRPO = f"{GRPO} train.batch_size=64 data.max_length=8192 rollout.max_new_tokens=7168"


def seconds(plan):
    return seconds_a_step(plan, Workload.full_length(plan))


def each_stated_layout(model, words, ranks, gpu, shape):
    """The plan of each layout that is accepted and leaves the headroom, stated as a user would."""
    for layout in workable_layouts(shape, ranks, "megatron"):
        stated = " ".join(f"parallel.{axis}={getattr(layout, axis)}" for axis in AXES)
        plan = plan_for(model, f"{words} {stated}", ranks, gpu=gpu, check_memory=False)
        if fits(plan, 0.95 * plan.gpu_memory):
            yield plan


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("Qwen2.5-32B", "--gpu L40S --nproc 4"),
        ("Qwen3.5-35B-A3B", "--gpu A100-40GB --nproc 8"),
        ("gpt-oss-20b", f"{GRPO} --gpu L40S"),
    ],
)
def test_these_are_valid_with_nothing_else_stated(model, words):
    report = json.loads(validate(model, *words.split(), "--json").stdout)
    assert (report["errors"], report["warnings"]) == ([], [])
    assert report["config"]["model"]["quantize"] is None and not report["config"]["model"]["quantize_experts"]


@pytest.mark.parametrize(
    ("model", "words", "ranks", "gpu"),
    [
        ("Qwen2.5-32B", "", 4, "L40S"),
        ("Qwen2.5-32B", "data.max_length=32768 train.batch_size=4", 8, "A100-40GB"),
        ("Qwen2.5-32B", GRPO, 4, "L40S"),
        ("Mixtral-8x7B", "task=dpo", 4, "H100"),
    ],
)
def test_a_job_that_does_not_fit_data_parallel_takes_the_fastest_layout_that_does(model, words, ranks, gpu):
    assert problems_of(model, f"{words} parallel.tensor=1", ranks, gpu=gpu)[0].startswith("Memory:")
    plan = plan_for(model, words, ranks, gpu=gpu)
    assert seconds(plan) == min(map(seconds, each_stated_layout(model, words, ranks, gpu, plan.shape)))
    assert "short of memory" in plan.reasons[0]


@pytest.mark.parametrize(
    ("model", "words", "gpu", "changes"),
    [
        ("Qwen3-8B", "", "H100", False),
        ("Qwen2.5-32B", "data.max_length=8192", "H100", False),
        ("Qwen3-8B", "train.batch_size=1 data.max_length=32768", "H100", True),
    ],
)
def test_a_job_that_fits_changes_layout_only_for_a_gain_of_a_half(model, words, gpu, changes):
    plan, usual = (plan_for(model, f"{words} {more}", 4, gpu=gpu) for more in ("", "parallel.tensor=1"))
    best = min(map(seconds, each_stated_layout(model, words, 4, gpu, plan.shape)))
    assert (seconds(usual) / best >= 1.5) == changes
    assert seconds(plan) == (best if changes else seconds(usual))
    assert bool(plan.reasons) == changes
    assert (best < seconds(usual) / 1.1) == (model == "Qwen2.5-32B" or changes)  # a smaller gain was passed over


@pytest.mark.parametrize("words", ["parallel.expert=1", "parallel.sequence=false", "lora.dropout=0.1"])
def test_no_layout_is_chosen_beside_a_stated_key_or_where_it_would_change_the_result(words):
    settings = "train.batch_size=1 data.max_length=32768"
    assert plan_for("Qwen3-8B", settings, 4, gpu="H100").layout != Layout(4)
    assert plan_for("Qwen3-8B", f"{settings} {words}", 4, gpu="H100").layout == Layout(4)


def test_a_chosen_layout_obeys_the_other_stated_settings():
    words = "recompute.granularity=full recompute.num_layers=64"  # which no pipeline stage has
    assert plan_for("Qwen2.5-32B", words, 8, gpu="L40S").layout.pipeline == 1
    assert plan_for("Qwen2.5-32B", "--nproc 2 --nnodes 4", gpu="A100-40GB").layout.tensor <= 2


def test_a_card_of_unknown_rates_is_not_taken_to_have_nvlink():
    known = plan_for("Qwen2.5-32B", "train.batch_size=4", 4, 48, gpu="H100")
    unknown = choose(replace(known, gpu=Gpu("RTX A6000", 48, 86)))
    assert known.layout.tensor > unknown.layout.tensor


def test_what_was_chosen_is_printed_in_words_that_state_it():
    output = validate("Qwen2.5-32B", *GRPO.split(), "--gpu", "L40S", "--nproc", 4).stdout
    words = " ".join(re.findall(r"(?m)^chosen +([^:]*):", output))
    assert "parallel." in words and "rollout.tensor=" in words
    chosen, stated = (plan_for("Qwen2.5-32B", f"{GRPO} {more}", 4, gpu="L40S") for more in ("", words))
    assert replace(stated, settings=chosen.settings, reasons=chosen.reasons) == chosen
    assert not stated.reasons


def test_a_saved_config_keeps_what_was_unstated_and_so_suits_other_gpus(tmp_path):
    first, words = plan_for("Qwen2.5-32B", GRPO, 4, gpu="L40S"), f"{GRPO} --gpu L40S --nproc 4 --json".split()
    (tmp_path / "config.yaml").write_text(dump_yaml(json.loads(validate("Qwen2.5-32B", *words).stdout)["config"]))
    second = plan_recipe(load_config(tmp_path / "config.yaml"), 1, gpu="B200")
    assert (first.layout.data < 4, first.rollout_tensor > 1) == (True, True)
    assert (second.layout, second.rollout_tensor) == (Layout(), 1)


def test_vllms_tensor_size_follows_the_steps_demand_for_cache():
    words = "parallel.expert=8 --nproc 8"
    long, alone = (plan_for("Qwen3-30B-A3B", f"{LONG_GRPO} {words} {x}", gpu="H100") for x in ("", "rollout.tensor=1"))
    assert (long.rollout_tensor, alone.rollout_tensor) == (4, 1)
    assert seconds(alone) > 2 * seconds(long)
    assert re.search(r"KV cache holds \d+ of a step's 512 sequences", long.reasons[0])
    assert "rollout.tensor=4" in forecast(alone).faster_layout.overrides
    short = f"{GRPO} {words} train.batch_size=8 data.max_length=512 rollout.max_new_tokens=16"
    assert plan_for("Qwen3-30B-A3B", short, gpu="H100").rollout_tensor == 1


def test_gpus_of_vllms_own_are_shared_out_but_never_added_to():
    words = f"{GRPO} rollout.colocate=false parallel.pipeline=2"
    assert plan_for("Qwen2.5-32B", f"{words} rollout.gpus=2", 2, gpu="L40S").rollout_tensor == 2
    assert "With rollout.tensor=2 it" in problems_of("Qwen2.5-32B", words, 2, gpu="L40S")[0]


def test_the_base_is_offloaded_when_the_step_wants_more_cache_than_one_group():
    words = f"{GRPO} data.max_length=4096 rollout.max_new_tokens=3584 train.batch_size="
    small, large = (plan_for("Qwen3-8B", f"{words}{size}", gpu="L40S") for size in (1, 32))
    assert (small.offload_base, large.offload_base) == (False, True)
    resident = plan_for("Qwen3-8B", f"{words}32 rollout.offload_base=false", gpu="L40S")
    assert not resident.offload_base and seconds(resident) > 1.5 * seconds(large)
    # An Engine's caller may score inside `serving()`, which an offloaded base would forbid.
    assert not choose(large.changed(usage={"scores_while_sampling": True})).offload_base


def test_a_restart_takes_another_layout_once_its_own_has_nothing_left_to_give():
    plans = [plan_for("Qwen2.5-32B", "", 2, gpu="H100")]
    while len(plans) < 5 and (leaner := leaner_plan(plans[-1])):
        plans.append(leaner)
    assert plans[0].layout == Layout(2) != plans[-1].layout
    assert training_phase(plans[-1]).total < training_phase(plans[0]).total - 20


def test_where_no_layout_fits_the_refusal_is_of_the_one_that_needs_least():
    with pytest.raises(InputError, match=r"which of the layouts of 2 GPUs needs least.*\nWith --nproc 4 it trains"):
        plan_for("Qwen2.5-32B", "", 2, gpu="RTX4090")
