"""Real vLLM that lorafit starts, in each placement and mode. On a GPU these run sleep, IPC and NCCL."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from lorafit.errors import RunError
from lorafit.models.tokenizer import load_tokenizer
from lorafit.sampling.vllm import sync
from lorafit.sampling.weights import WeightSource, broadcast_buckets
from tests.commands import read_metrics, wait_until_gone
from tests.engines import plan_for, planned, planned_adapter, train
from tests.grpo import (
    FAR,
    REQUESTS,
    VLLM_DTYPE,
    VLLM_KL_LIMIT,
    Policy,
    check_endings,
    check_follows_updates,
    check_multi_turn,
    multi_turn,
    open_policy,
    rollout_kl,
    sample,
)
from tests.sampling.checks import (
    check_blocks_at_once,
    check_greedy,
    check_special_stop_string,
    check_top_k_and_top_p,
    check_top_logprobs,
    check_updates_in_flight,
)

pytestmark = pytest.mark.vllm

STOP = "e"
# vLLM fuses q, k and v, and gate and up. These adapt only a part of each, and leave one layer alone.
SOME_MODULES = "lora.target_modules=[layers.0.*.q_proj, layers.2.*.up_proj, layers.2.*.o_proj]"
NF4 = "model.quantize=nf4"  # so vLLM must be given the base too, in the layers that have no adapter as well
CASES = {
    "colocated_merged": ["rollout.offload_base=true", "lora.dora=true"],
    "colocated_adapter": ["rollout.merge_lora=false", "lora.rslora=true", "lora.type=fused", NF4],
    "apart_merged": ["rollout.colocate=false", SOME_MODULES, NF4],
    "apart_adapter": ["rollout.colocate=false", "rollout.merge_lora=false"],
}


@pytest.fixture(scope="module", params=CASES)
def case(request, vllm, world, recipe, tmp_path_factory):
    if request.param.startswith("apart") and torch.cuda.device_count() == 1:
        pytest.skip("needs a second GPU")
    settings = ["rollout.engine=vllm", f"rollout.executable={vllm}", f"rollout.stop={STOP}", "data.max_length=400"]
    settings += [f"model.dtype={VLLM_DTYPE}", *CASES[request.param]]
    plan = plan_for(recipe, tmp_path_factory.mktemp(request.param), *settings)
    with pytest.MonkeyPatch.context() as patch, open_policy(world, plan) as policy:
        patch.setattr("lorafit.sampling.weights.BUCKET_BYTES", 50_000)  # so that buckets end inside vLLM's fused layers
        [server] = policy.rank.sampler.servers
        processes = psutil.Process(server.process.child.supervisor.pid).children(recursive=True)
        yield SimpleNamespace(policy=policy, server=server, settings=settings, processes=processes)
    wait_until_gone(processes)


def test_the_sampler_follows_large_updates(case, record_property):
    record_property("rollout_kl", check_follows_updates(case.policy, VLLM_KL_LIMIT))


def test_the_base_is_served_after_an_adapter(case):
    case.policy.randomize()
    sample(case.policy)
    base = replace(case.policy, adapter=case.policy.engine.base)
    groups = sample(base)
    assert rollout_kl(base, groups) < VLLM_KL_LIMIT < FAR < rollout_kl(case.policy, groups)


def test_completions_end_where_they_should(case):
    case.policy.adapter = planned_adapter(case.policy.engine)
    check_endings(case.policy, load_tokenizer(case.policy.engine.plan.settings.model), STOP)


def test_a_special_token_is_a_stop_string_too(case):
    check_special_stop_string(case.policy)


@pytest.mark.skipif(VLLM_DTYPE != "float32", reason="rounding changes which tokens are kept")
@pytest.mark.parametrize("case", ["apart_adapter"], indirect=True)
def test_greedy_top_k_and_top_p_are_those_of_transformers(case, recipe):
    check_greedy(case.policy.engine.base, recipe.parent / "model")
    check_top_k_and_top_p(case.policy.engine.base, recipe.parent / "model")
    check_top_logprobs(case.policy.engine.base, recipe.parent / "model")


@pytest.mark.skipif(VLLM_DTYPE != "float32", reason="rounding moves single tokens further")
@pytest.mark.parametrize("case", ["colocated_adapter", "apart_merged"], indirect=True)
def test_blocks_are_open_at_once_and_updated_while_requests_run(case):
    check_blocks_at_once(case.policy)
    check_updates_in_flight(case.policy, pauses=case.policy.engine.plan.settings.rollout.colocate)


@pytest.mark.skipif(VLLM_DTYPE != "float32", reason="rounding moves single tokens further")
def test_an_adapter_on_the_head_alone_is_updated_while_requests_run(vllm, world, recipe, tmp_path):
    settings = ["rollout.engine=vllm", f"rollout.executable={vllm}", "rollout.merge_lora=false", "data.max_length=400"]
    with open_policy(world, plan_for(recipe, tmp_path, *settings, "lora.target_modules=lm_head")) as policy:
        check_updates_in_flight(policy, pauses=False)


@pytest.mark.parametrize("case", ["apart_merged"], indirect=True)
def test_its_metrics_show_progress_while_it_samples(case):
    before = case.server._token_counters()
    sample(case.policy)
    assert before
    assert case.server._token_counters() != before


def test_a_run_stays_on_policy(case, recipe, tmp_path):
    lines = read_metrics(train(case.policy.engine, planned(recipe, tmp_path, *case.settings).config))
    assert len(lines) == 4
    assert all(line["rollout_kl"] < VLLM_KL_LIMIT and line["sync_s"] > 0 and line["grad_norm"] > 0 for line in lines)


@pytest.mark.parametrize("case", ["colocated_adapter", "apart_merged"], indirect=True)
def test_a_run_stays_on_policy_over_several_turns(case, recipe, tmp_path):
    config = planned(recipe, tmp_path, *multi_turn(recipe.parent), *case.settings, "train.steps=2").config
    assert len(check_multi_turn(train(case.policy.engine, config), VLLM_KL_LIMIT)) == 2


def test_a_run_whose_sync_sends_nothing_new_stops_before_step_1(case, world, recipe, tmp_path, monkeypatch):
    rank, fresh = case.policy.rank, Policy(case.policy.engine, planned_adapter(case.policy.engine))
    first = [list(part) for part in WeightSource(rank.plan, world).parts(rank.trainer, fresh.state, rank.sampler.needs)]
    monkeypatch.setattr(WeightSource, "parts", lambda *_: first)
    with pytest.raises(RunError, match="does not serve the policy being trained"):
        train(case.policy.engine, planned(recipe, tmp_path, *case.settings).config)
    assert not read_metrics(tmp_path)


def test_it_starts_as_the_mode_needs_and_only_this_user_can_reach_it(case):
    rollout = case.policy.engine.plan.settings.rollout
    lora = case.server.get("/server_info", config_format="json")["vllm_config"]["lora_config"]
    assert (lora and lora["max_lora_rank"]) == (None if rollout.merge_lora else 8)
    assert case.server.get("/is_sleeping")["is_sleeping"] == rollout.colocate
    listening = [c for c in case.processes[0].net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1"}  # torch.distributed's own
    socket = Path(case.server.url.removeprefix("unix:"))
    assert socket.is_socket()
    assert socket.parent.stat().st_mode & 0o077 == 0
    assert "--port" not in case.server.process.child.supervisor.args
    assert case.server.process.log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("case", ["colocated_merged"], indirect=True)
def test_every_weight_is_sent_after_a_sleep_that_discards_them(case):
    """A CPU's sleep keeps the weights, so vLLM is asked to scramble them first."""
    with case.policy.adapter.serving() as sampler:
        case.server.post("/weight_checker", {"action": "reset"})
        scrambled = sampler.sample(REQUESTS)
    assert rollout_kl(case.policy, scrambled) > FAR
    assert rollout_kl(case.policy, sample(case.policy)) < VLLM_KL_LIMIT


@pytest.mark.parametrize("case", ["apart_merged"], indirect=True)
def test_only_adapted_blocks_are_sent_to_a_server_that_stays_awake(case, monkeypatch):
    sent = []

    def watched(world, parts):
        for bucket in broadcast_buckets(world, parts):
            sent.extend(bucket.tensors())
            yield bucket

    monkeypatch.setattr(sync, "broadcast_buckets", watched)
    sample(case.policy)
    assert {".".join(name.split(".")[2:4]) for name in sent} == {"0.self_attn", "2.self_attn", "2.mlp"}


@pytest.mark.parametrize("case", ["apart_merged"], indirect=True)
def test_samples_of_another_version_stop_the_run(case):
    with case.policy.adapter.serving() as sampler:
        case.server.post("/update_weight_version", {"new_version": "another-run"})
        with pytest.raises(RunError, match="version 'another-run'"):
            sampler.sample(REQUESTS)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["colocated_merged", "colocated_adapter"], indirect=True)
def test_a_sleeping_engine_gives_its_memory_back(case):
    with case.policy.adapter.serving():
        awake, total = torch.cuda.mem_get_info()
    assert torch.cuda.mem_get_info()[0] - awake > 0.3 * total
