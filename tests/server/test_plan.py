"""What the server plans for real models and cards, from their config.json alone."""

import sys

import pytest

from lorafit.errors import InputError
from lorafit.plan import planner
from lorafit.plan.gpus import find_card
from lorafit.plan.memory import estimate
from lorafit.server.settings import server_plan
from tests.plan.shapes import SHAPES


@pytest.fixture
def plan_on(monkeypatch, tmp_path):
    def plan(card, count, model, *words):
        monkeypatch.setattr(planner, "find_gpus", lambda: [find_card(card)] * count)
        monkeypatch.setattr(planner, "host_memory", lambda: 1000)
        monkeypatch.setattr(planner, "machine_problems", lambda *_: [])
        return server_plan(str(SHAPES / model), [f"rollout.executable={sys.executable}", *words], tmp_path, None)[1]

    return plan


def test_the_plan_holds_every_adapter_that_is_admitted(plan_on):
    roomy, fewest = plan_on("H100", 1, "Qwen3-8B"), plan_on("H100", 1, "Qwen3-8B", "server.max_adapters=2")
    count = roomy.settings.usage.adapters
    assert count > 2 and not roomy.merge_lora
    for ours, theirs in zip(estimate(roomy), estimate(fewest), strict=True):
        assert ours.fits()
        assert ours.rows["adapter_and_optimizer"] == pytest.approx(theirs.rows["adapter_and_optimizer"] * count / 2)
    with pytest.raises(InputError, match=r"With server\.max_rank=\d+ it trains"):
        plan_on("4090", 1, "Qwen3-8B")


def test_a_head_that_vllm_cannot_take_is_merged_or_left_out(plan_on):
    assert plan_on("H100", 4, "gemma-4-26B-A4B", "server.max_rank=16").merge_lora
    with pytest.raises(InputError, match=r"server\.train_unembed=false"):
        plan_on("H100", 1, "gpt-oss-20b", "server.max_rank=16")
    assert not plan_on("H100", 1, "gpt-oss-20b", "server.max_rank=16", "server.train_unembed=false").merge_lora
