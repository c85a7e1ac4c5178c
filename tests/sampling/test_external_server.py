"""A real vLLM that the user started, with a key and with nothing of lorafit's in it."""

import logging
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafit.engine.rank import Rank
from lorafit.errors import InputError, RunError
from lorafit.sampling.protocol import Request
from lorafit.sampling.vllm import completions, external_server, restore
from lorafit.sampling.vllm.client import Server, VllmProcess, free_port
from lorafit.sampling.vllm.managed_server import CPU_VARIABLES
from tests.commands import read_metrics, train_here
from tests.engines import plan_for
from tests.grpo import (
    FAR,
    REQUESTS,
    VLLM_DTYPE,
    VLLM_KL_LIMIT,
    check_follows_updates,
    multi_turn,
    open_policy,
    read_rollouts,
    rollout_kl,
    sample,
)
from tests.sampling.checks import check_top_logprobs
from tests.teachers import check_first_step, save_random_adapter, with_adapter
from tests.tokenizer import save_tiny_tokenizer

pytestmark = pytest.mark.vllm

KEY = "a-key-for-this-test"
SOME_MODULES = "lora.target_modules=[layers.1.*.k_proj, layers.1.*.down_proj]"


@contextmanager
def serving(vllm, model, log, options, variables):
    port = free_port("127.0.0.1")
    options |= {"host": "127.0.0.1", "port": port, "dtype": VLLM_DTYPE, "enforce_eager": True}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": ""}
    if torch.cuda.is_available():
        options["gpu_memory_utilization"] = 0.3
    else:
        variables |= CPU_VARIABLES
    with closing(VllmProcess(vllm, model, options, variables, log)) as process:
        server = Server(f"http://127.0.0.1:{port}", 600, process)
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def server(vllm, recipe, tmp_path_factory):
    options = {"served_model_name": "theirs", "enable_lora": True, "logprobs_mode": "processed_logprobs"}
    options["enable_scale_out"] = True
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        with serving(
            vllm, recipe.parent / "model", tmp_path_factory.mktemp("server") / "log", options, variables
        ) as server:
            yield server


@pytest.fixture
def settings(server, tmp_path):
    placement = ["rollout.engine=auto", "rollout.colocate=false", f"rollout.server_url={server.url}/v1/"]
    return [*placement, f"rollout.sync_dir={tmp_path}/shared", "data.max_length=400", f"model.dtype={VLLM_DTYPE}"]


def adapters_on(server):
    return [model["id"] for model in server.get("/v1/models")["data"] if model["parent"]]


def as_others_see_it(server):
    """Its base's answer, and all that a run may change."""
    body = {"prompt": list(range(10, 90)) * 4, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    logprobs = server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    return (
        [round(each, 3) for each in logprobs],
        adapters_on(server),
        server.get("/weight_info"),
        server.get("/is_paused"),
    )


def test_adapters_go_through_the_folder_and_old_ones_are_removed(world, recipe, server, settings, tmp_path):
    before = as_others_see_it(server)
    with open_policy(world, plan_for(recipe, tmp_path, *settings)) as policy:  # with no merge_lora stated
        check_follows_updates(policy, VLLM_KL_LIMIT)
        assert as_others_see_it(server)[0] == before[0]
        with policy.adapter.serving() as sampler:
            sampler.update()
            assert [path.name for path in tmp_path.glob("shared/*/*")] == adapters_on(server) == [sampler.version]
            assert all(path.stat().st_mode & 0o044 for path in tmp_path.glob("shared/**/*"))  # its user may be another
    assert not list((tmp_path / "shared").iterdir())
    assert not adapters_on(server)


def test_a_server_without_the_token_routes_finishes_a_request_on_its_first_version(
    world, recipe, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(Server, "has_token_routes", False)
    request = Request([1, 20], 1, 200, seed=0, temperature=0.7, stop_ids=[])
    with open_policy(world, plan_for(recipe, tmp_path, *settings)) as policy, policy.adapter.serving() as sampler:
        first, answer = sampler.version, sampler.submit(request)
        sampler.sample(REQUESTS[2:])
        policy.randomize()
        sampler.update()
        assert rollout_kl(policy, sampler.sample(REQUESTS)) < VLLM_KL_LIMIT
        assert set(answer.result()[0].versions) == {first}
        assert rollout_kl(policy, [answer.result()], [request], adapter=policy.engine.base) < VLLM_KL_LIMIT
        if VLLM_DTYPE == "float32":
            check_top_logprobs(policy.engine.base, recipe.parent / "model")


def test_the_key_is_neither_logged_nor_saved(world, recipe, settings, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    run = train_here(world, recipe, tmp_path / "run", *settings, "rollout.merge_lora=false")
    assert max(line["rollout_kl"] for line in read_metrics(run)) < VLLM_KL_LIMIT
    assert KEY not in caplog.text
    assert not [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_the_exported_adapter_gives_the_trainers_logprobs(world, recipe, server, settings, tmp_path):
    settings += ["rollout.merge_lora=false", "lora.rslora=true"]
    adapter = train_here(world, recipe, tmp_path / "run", *settings) / "adapter"
    server.post("/v1/load_lora_adapter", {"lora_name": "export", "lora_path": str(adapter)})
    with open_policy(world, plan_for(recipe, tmp_path, *settings, f"lora.from_adapter={adapter}")) as policy:
        groups = [future.result() for future in policy.rank.sampler.submit(0, "export", REQUESTS)]
        assert rollout_kl(policy, groups) < VLLM_KL_LIMIT < FAR < rollout_kl(policy, groups, adapter=policy.engine.base)
    server.post("/v1/unload_lora_adapter", {"lora_name": "export"})


def test_an_adapter_on_the_students_own_server_teaches(world, recipe, server, settings, tmp_path):
    adapter = save_random_adapter(recipe, tmp_path / "teacher", seed=2)
    server.post("/v1/load_lora_adapter", {"lora_name": "wise", "lora_path": str(adapter)})
    settings += ["rollout.merge_lora=false", f"distill.teacher={server.url}/v1", "distill.teacher_name=wise"]
    tolerance = 1e-4 if VLLM_DTYPE == "float32" else 0.2
    try:
        teacher = with_adapter(recipe, adapter)
        check_first_step(world, recipe, tmp_path, teacher, *settings, temperature=1, tolerance=tolerance)
    finally:
        server.post("/v1/unload_lora_adapter", {"lora_name": "wise"})


def test_a_teachers_server_that_will_not_do_is_refused_before_the_base_loads(world, recipe, server, tmp_path):
    other = shutil.copytree(recipe.parent / "model", tmp_path / "other")
    save_tiny_tokenizer(other, special=["<more>"])
    settings = ["task=distill", "rollout.temperature=1", f"distill.teacher={server.url}"]
    for word, message in {
        f"model.path={other}": "has another vocabulary",
        "distill.teacher_name=absent": "serves theirs, but not absent",
        "data.max_length=512": "scores at most 511 tokens",
    }.items():
        with mock.patch.object(Rank, "load_base", side_effect=AssertionError), pytest.raises(InputError, match=message):
            train_here(world, recipe, tmp_path / "run", *settings, word)


def test_a_missing_key_names_its_variable(world, recipe, settings, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(RunError, match="Set VLLM_API_KEY"):
        train_here(world, recipe, tmp_path / "run", *settings)


def test_a_folder_that_the_server_cannot_see_stops_the_run_before_step_1(world, recipe, settings, tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    private = os.dup2(folder, 900)  # a path that only this process resolves, as on another machine
    try:
        with pytest.raises(RunError, match=r"rollout\.sync_dir: a server cannot read"):
            more = ["rollout.merge_lora=false", f"rollout.sync_dir=/proc/self/fd/{private}/shared"]
            train_here(world, recipe, tmp_path / "run", *settings, *more)
    finally:
        os.close(folder)
        os.close(private)
    assert not read_metrics(tmp_path / "run")


@pytest.mark.parametrize("merges", [False, True])
def test_episodes_run_ahead_and_resume(world, recipe, settings, tmp_path, merges):
    settings += [f"rollout.merge_lora={merges}", "rollout.overlap=2", *multi_turn(tmp_path), "train.batch_size=2"]
    settings += ["train.steps=5", "grpo.group_size=2"]
    train_here(world, recipe, tmp_path / "run", *settings, told_to_stop=lambda: True)
    lines = read_metrics(train_here(world, recipe, tmp_path / "run", *settings, resume=True))
    assert 0 < max(line["staleness"] for line in lines) <= 2
    assert max(line.get("sampler_kl", 0) for line in lines) < VLLM_KL_LIMIT < max(line["rollout_kl"] for line in lines)
    assert len({row["prompt"] for row in read_rollouts(tmp_path / "run")}) == 10  # each of the rows


@pytest.mark.parametrize("words", [[], [SOME_MODULES, "model.quantize=nf4"]])
def test_merged_weights_go_through_the_folder_and_the_base_is_put_back(
    world, recipe, server, settings, tmp_path, words
):
    before = as_others_see_it(server)
    server.post("/pause")  # as a run whose machine died during a sync leaves it
    with open_policy(world, plan_for(recipe, tmp_path, *settings, "rollout.merge_lora=true", *words)) as policy:
        check_follows_updates(policy, VLLM_KL_LIMIT)
        assert not list(tmp_path.glob("shared/*/*"))
        assert as_others_see_it(server)[0] != before[0]
    assert as_others_see_it(server) == before


@pytest.mark.parametrize("merges", [True, False])
def test_the_server_is_restored_when_the_rank_is_killed(world, recipe, server, settings, tmp_path, merges):
    """A killed rank does nothing but close its files."""
    before, started, start = as_others_see_it(server), [], subprocess.Popen
    with (
        mock.patch.object(restore.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]),
        open_policy(world, plan_for(recipe, tmp_path, *settings, f"rollout.merge_lora={merges}")) as policy,
    ):
        policy.randomize()
        policy.engine._session.call("serve", policy.adapter._handle, "killed", [])
        assert as_others_see_it(server) != before
        [restorer] = [process for process in started if restore.__name__ in process.args]
        restorer.terminate()  # as a scheduler does to every process of the job
        restorer.stdin.close()
        assert restorer.wait() == 0
        assert as_others_see_it(server) == before
        restorer.stdin = None


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.quantize=nf4", "for its quantised base, this run must overwrite"),
        ("lora.dora=true", "DoRA.*Set it to true"),
        ("lora.target_modules=lm_head", "Start it with --enable-lora-embedding-modules"),
        ("data.max_length=513", "takes only 512 tokens.*Set it to 512"),
    ],
)
def test_a_run_that_the_server_cannot_serve_unchanged_is_refused(world, recipe, settings, tmp_path, word, message):
    with pytest.raises(InputError, match=message):
        train_here(world, recipe, tmp_path / "run", *settings, word)


def test_a_server_that_takes_no_adapter_is_sent_merged_weights(world, recipe, server, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(external_server, "_takes_adapters", lambda _: False)
    with open_policy(world, plan_for(recipe, tmp_path, *settings)) as policy:
        assert sample(policy)[0][0].version == server.get("/weight_info")["weight_version"]


def test_a_server_whose_base_is_another_fails_the_trial(world, recipe, server, settings, tmp_path):
    other = shutil.copytree(recipe.parent / "model", tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({name: each.roll(1, 0) for name, each in weights.items()}, other / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunError, match="same base model, unmodified"):
        train_here(world, recipe, tmp_path / "run", *settings, f"model.path={other}")


def test_a_server_started_for_serving_alone_is_told_what_it_lacks(vllm, world, recipe, tmp_path, monkeypatch):
    with serving(vllm, recipe.parent / "model", tmp_path / "log", {}, {}) as server:
        settings = ["rollout.engine=vllm", "rollout.colocate=false", f"rollout.server_url={server.url}"]
        with pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE=1"):
            train_here(world, recipe, tmp_path / "run", *settings)
        with pytest.raises(InputError, match="--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
            train_here(world, recipe, tmp_path / "run", *settings, "rollout.merge_lora=false")
        monkeypatch.setattr(external_server, "_takes_adapters", lambda _: True)
        with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
            train_here(world, recipe, tmp_path / "run", *settings, "rollout.merge_lora=false")
        with closing(Server(server.url, 60)) as outside, pytest.raises(RunError, match="ignore temperature, top_p"):
            completions.ask(outside, None, Request([1, 20], 1, 4, seed=0, top_k=2), "id", None)
        assert not server.has_token_routes
