"""The speed model: its figures against the bounds that hold of any step, and the layouts that it names."""

import json
import re

import pytest

from lorafit.plan.gpus import CARDS
from lorafit.plan.report import forecast
from lorafit.plan.speed import Workload
from tests.plan.shapes import plan_for, validate

GRPO = "task=grpo grpo.reward=gsm8k rollout.engine=vllm"


def rate(model, words="", gpu="H100"):
    return forecast(plan_for(model, words, gpu=gpu)).tokens_per_second


def test_the_estimate_is_printed_as_one():
    output = validate("Qwen3-8B", "--gpu", "H100").stdout
    assert re.search(r"speed +about [\d,]+ tokens/s.*a model, not a measurement", output)
    assert "tokens/s" not in validate("Qwen3-8B", "--gpu-memory", 80).stdout


@pytest.mark.parametrize(("model", "floor", "peft"), [("Qwen3-8B", 18_392, 10_140), ("Qwen3-0.6B", 127_772, 17_630)])
def test_it_lies_between_peft_and_the_floor_as_measured_on_an_h200(model, floor, peft):
    assert peft < rate(model, "data.max_length=4096 train.batch_size=1", "H200") < floor


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_no_card_is_promised_more_than_its_peak(card):
    flops = 4 * 1.24e9 * rate("Llama-3.2-1B", gpu=card.name)
    assert 0.2 < flops / (1e12 * (card.rates.bf16 or card.rates.fp32)) < 0.8


@pytest.mark.parametrize(
    "words",
    [
        "recompute.granularity=full",
        "recompute.granularity=selective",
        "model.quantize=nf4 train.micro_batch_tokens=4096",
        "train.compile=false",
        "backend=fsdp2",
        "train.micro_batch_tokens=2048",
        "data.max_length=8192",
    ],
)
def test_what_costs_time_lowers_the_estimate(words):
    assert rate("Qwen3-8B", words) < rate("Qwen3-8B") < rate("Qwen3-8B", "model.quantize=fp8")


def test_short_unpacked_examples_are_bound_by_the_host():
    plans = (plan_for("Qwen3-8B", f"data.packing={packing}", gpu="H100") for packing in (False, True))
    assert [forecast(plan, Workload(64, 200, 200)).is_host_bound for plan in plans] == [True, False]


def test_grpo_counts_sampling_unless_it_overlaps():
    words = f"{GRPO} rollout.colocate=false rollout.overlap="
    apart, together = (forecast(plan_for("Qwen3-8B", f"{words}{on}", gpu="H100")) for on in (False, True))
    assert apart.sampling_seconds > 512 * 16e9 / 3350e9  # each new token reads the weights
    assert apart.step_seconds == apart.sampling_seconds + apart.training_seconds > together.step_seconds


@pytest.mark.parametrize(
    ("model", "words", "gpu", "expected"),
    [
        ("Qwen3-30B-A3B", "parallel.expert=1 --nproc 4", "H100", "parallel.expert=4"),
        ("Qwen3-8B", "parallel.tensor=8 --nproc 8", "H100", "parallel.tensor=1"),
        ("Qwen3-4B", "parallel.tensor=2 --nproc 2", "RTX4090", "parallel.tensor=1"),
        ("Qwen3-8B", "--nproc 8", "H100", None),
        ("Qwen3-8B", "--nproc 1", "H100", None),
    ],
)
def test_a_clearly_faster_layout_is_named_and_is_as_fast_as_said(model, words, gpu, expected):
    before = forecast(plan_for(model, words, gpu=gpu))
    assert getattr(before.faster_layout, "overrides", None) == expected
    if expected:
        after = forecast(plan_for(model, f"{words} {expected}", gpu=gpu))
        assert after.tokens_per_second == pytest.approx(before.faster_layout.speedup * before.tokens_per_second)
        assert after.faster_layout is None


def test_the_faster_layout_is_in_the_text_and_the_json():
    words = ("Qwen3-30B-A3B", "parallel.expert=1", "--gpu", "H100", "--nproc", 4)
    assert "With parallel.expert=4, the same GPUs" in validate(*words).stdout
    assert json.loads(validate(*words, "--json").stdout)["estimated_speed"]["faster_layout"]["speedup"] > 1.2
