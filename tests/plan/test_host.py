"""Host memory, as a row of the plan."""

import json
import re

import pytest

from lorafit.plan import memory, planner
from lorafit.plan.gpus import GIB, find_card
from lorafit.plan.memory import host_phase
from tests.plan.shapes import plan_for, problems_of, validate

GRPO = "task=grpo grpo.reward=gsm8k rollout.engine=vllm"
WEIGHTS = 2 * 32.76e9 / GIB  # Qwen2.5-32B's published count, in bf16


@pytest.fixture
def node(monkeypatch):
    """Makes this machine one with these GPUs and GiB of host memory."""

    def having(gpus, card, gib):
        monkeypatch.setattr(planner, "find_gpus", lambda: [find_card(card)] * gpus)
        monkeypatch.setattr(planner, "host_memory", lambda: gib)

    return having


def rows(words, ranks=8):
    return host_phase(plan_for("Qwen2.5-32B", words, ranks, gpu="H200")).rows


@pytest.mark.parametrize(
    ("words", "copies"),
    [("", 1), ("parallel.tensor=2", 1), ("backend=fsdp2", 1), ("parallel.pipeline=2 --nnodes 2", 0.5)],
)
def test_a_node_holds_each_part_of_an_offloaded_base_once(words, copies):
    held = rows(f"{GRPO} rollout.offload_base=true {words}")["offloaded_base"]
    assert held == pytest.approx(copies * WEIGHTS, rel=0.02)


def test_a_sleeping_sampler_is_on_the_host_unless_it_discards_its_weights():
    assert rows(f"{GRPO} rollout.tensor=1")["sleeping_sampler"] == 0
    for words, copies in {"rollout.merge_lora=false rollout.tensor=2": 4, "rollout.engine=transformers": 8}.items():
        assert rows(f"{GRPO} {words}")["sleeping_sampler"] == pytest.approx(copies * WEIGHTS, rel=0.02)


def test_offloaded_activations_are_those_of_every_rank_of_the_node():
    held = rows("recompute.granularity=full recompute.offload=true data.max_length=32768")["offloaded_activations"]
    assert held == pytest.approx(8 * 64 * 32768 * 5120 * 2 / GIB, rel=0.03)


def test_it_is_checked_on_this_machine_and_assumed_of_another(node):
    words = f"{GRPO} rollout.offload_base=true"
    node(1, "H200", 64)
    (problem,) = problems_of("Qwen2.5-32B", words)
    assert re.match(r"Memory: the host needs \d+.* may use 64.0.*offloaded base 6\d", problem)
    assert "With rollout.offload_base=auto" in problem and "--nproc" not in problem
    node(1, "H200", 96)
    assert re.search(r"host +\d+\.\d GiB .* of 96.0: offloaded base", validate("Qwen2.5-32B", *words.split()).stdout)
    report = json.loads(validate("Qwen2.5-32B", *words.split(), "--gpu=H200", "--json").stdout)
    assert re.match(r"A node has 6\d GiB of host memory", report["assumed"][-1])
    assert report["plan"]["host_memory_gib"]["offloaded_base"] == pytest.approx(WEIGHTS, rel=0.02)


def test_auto_offloads_nothing_that_the_host_cannot_hold(node):
    words = f"{GRPO} data.max_length=4096 rollout.max_new_tokens=3584"
    for gib, offloads in ((64, True), (16, False)):
        node(1, "L40S", gib)
        assert plan_for("Qwen3-8B", words).offload_base == offloads


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 2 * GIB, "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": 2 * GIB}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2 * GIB, "memory/memory.limit_in_bytes": 2**63}),
    ],
    ids=["Slurm", "Docker", "version 1"],
)
def test_a_control_groups_limit_is_the_hosts_memory(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"own": f"9:cpu,cpuacct:/job\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.host_memory() == 2
