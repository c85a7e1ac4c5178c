import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from lorafit import Engine
from lorafit.api.planning import checked_plan
from lorafit.config.engine import EngineSettings
from lorafit.config.load import load_draft
from lorafit.engine.launch.commands import Assignment
from lorafit.engine.launch.launcher import Cluster, Launcher, rank_variables
from lorafit.engine.launch.nodes import Nodes, find_nodes
from lorafit.engine.launch.signals import Interrupted, StopSignals
from lorafit.errors import InputError, RunError
from lorafit.plan.planner import make_plan
from lorafit.plan.report import memory_advice
from lorafit.plan.search import leaner_plan
from lorafit.runs.events import Stepped
from tests import grpo
from tests.commands import Launched, adapter_of, checkpoints_of, curve, make_project, read_metrics, train_here


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    return make_project(tmp_path, tiny("qwen3"))


def plan_of(recipe, ranks=1):
    draft = load_draft(recipe, ["train.micro_batch_tokens=64"], {"output_dir": str(recipe.parent / "run")})
    return checked_plan(draft, ranks, gpu_memory=80).plan


def launcher_of(recipe, entry, nodes=None):
    nodes = nodes or Nodes()
    return Launcher(recipe.parent / f"run/logs/node-{nodes.rank}.log", nodes, entry=f"tests.launch.jobs:{entry}")


def test_two_nodes_continue_a_one_node_run_on_another_layout(world, recipe, tmp_path, free_port):
    expected = train_here(world, recipe, tmp_path / "one-node", "train.steps=5")
    events = []
    stop = {"show": events.append, "told_to_stop": lambda: sum(isinstance(e, Stepped) for e in events) == 2}
    run = train_here(world, recipe, tmp_path / "two-nodes", "train.steps=5", **stop)
    command = ["sft", recipe, "train.steps=5", "parallel.pipeline=2", "--output", run, "--resume", "--nproc=1"]
    flags = ["--nnodes=2", "--node-rank=0", f"--rdzv-endpoint=127.0.0.1:{free_port}"]
    slurm = {"SLURM_NNODES": "2", "SLURM_NODEID": "1", "SLURM_JOB_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port)}
    with Launched(*command, *flags) as first, Launched(*command, env=os.environ | slurm) as second:
        assert "step 3/5" in first.finish() and "step 2/5" not in first.output
        assert f"vllm serve {tmp_path}/model --enable-lora --max-lora-rank 8" in second.finish()
    assert curve(run) == pytest.approx(curve(expected), rel=1e-4)
    for name, tensor in adapter_of(expected).items():
        np.testing.assert_allclose(adapter_of(run)[name], tensor, atol=1e-4)


def test_a_signal_to_the_second_node_saves_and_stops_a_run_that_samples_on_both(tiny, tmp_path, free_port):
    recipe, run = grpo.make_project(tmp_path, tiny("qwen3")), tmp_path / "run"
    command = ["grpo", recipe, "train.steps=100000", "--output", run, "--nproc=1", "--nnodes=2"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port}"]
    options = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    with (
        Launched(*command, "--node-rank=0", **options) as first,
        Launched(*command, "--node-rank=1", **options) as second,
    ):
        second.wait_until(lambda: "step 1/" in second.output)
        first.note_descendants()
        second.process.terminate()
        assert all("--resume" in node.finish(128 + signal.SIGTERM) for node in (first, second))
    assert checkpoints_of(run) == [f"step-{len(read_metrics(run)):06d}"]
    assert all(line["rollout_kl"] < grpo.KL_LIMIT for line in read_metrics(run))


def outcomes_of_two_nodes(work, recipe, port, entry="FailingRank"):
    """What `work` returns on node 0 and the plan that node 1 ends with, or else their errors."""

    def node(rank):
        launcher = launcher_of(recipe, entry, Nodes(2, rank, "127.0.0.1", port))
        try:
            if rank:
                launcher.host(plan)
                return launcher.plan
            with Engine(plan, launcher=launcher) as engine:
                return work(engine, launcher.ranks)
        except (InputError, RunError) as error:
            return type(error), str(error).partition("The ranks' own output")[0]

    plan = plan_of(recipe, 2)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(node, (0, 1)))


def test_every_node_ends_with_the_first_real_error(recipe, free_port):
    first, second = outcomes_of_two_nodes(
        lambda _, ranks: ranks.submit("raise_while_the_first_hangs").result(), recipe, free_port
    )
    assert first == second
    assert first[1].startswith("Rank 1 failed: ZeroDivisionError: the real cause")


def test_every_node_ends_with_an_error_that_the_task_had_before_they_met(recipe, free_port):
    def work(engine, ranks):
        raise InputError("rows.jsonl, line 3: is no row")

    assert outcomes_of_two_nodes(work, recipe, free_port) == [(InputError, "rows.jsonl, line 3: is no row")] * 2


@pytest.mark.cold
def test_on_a_machine_with_gpus_the_ranks_are_forked_before_megatron_is_imported(recipe, tmp_path, monkeypatch):
    """Importing it initialises CUDA, which a forked process cannot then use. It also loads Triton, which shows here."""
    monkeypatch.setattr("lorafit.engine.launch.launcher.find_gpus", lambda: ["a GPU"])
    plan = make_plan(EngineSettings(model={"path": str(tmp_path / "model")}), 2)
    with Cluster(Assignment(plan, entry="tests.launch.jobs:NetworkRank"), Nodes(), tmp_path / "log") as cluster:
        assert len(cluster.submit("hosts").result()) == 2
        [agent] = psutil.Process(cluster._agent.supervisor.pid).children()
        libraries = " ".join(each.path for each in agent.memory_maps())
        assert "libtorch" in libraries and "libtriton" not in libraries


def test_only_a_second_ctrl_c_insists_and_not_an_echo_of_the_first(monkeypatch):
    signals = StopSignals(can_save=True)
    with signals.listening():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert signals.received == signal.SIGINT
        monkeypatch.setattr("lorafit.engine.launch.signals.ECHO_SECONDS", -1)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Interrupted) as interrupted:
            signal.raise_signal(signal.SIGINT)
    assert interrupted.value.exit_status == 130


def test_a_schedulers_warning_stops_the_run_and_a_hangup_under_nohup_does_not():
    before, signals = signal.signal(signal.SIGHUP, signal.SIG_IGN), StopSignals(can_save=True)
    with signals.listening():
        signal.raise_signal(signal.SIGHUP)
        assert callable(signal.getsignal(signal.SIGUSR1))
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGHUP, before)
    assert signals.received == signal.SIGUSR1


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_do_not_reach_ranks_that_share_memory_with_vllm(recipe, name, monkeypatch, caplog):
    monkeypatch.setenv(name, "max_split_size_mb:64, expandable_segments: True")
    sft = plan_of(recipe)
    assert rank_variables(sft, Nodes())[name] == os.environ[name]
    grpo = replace(sft.changed(usage={"samples": True}), sampler="vllm")
    assert rank_variables(grpo, Nodes())[name] == "max_split_size_mb:64, expandable_segments: False"
    assert f"{name}: expandable_segments is turned off" in caplog.text


@pytest.mark.parametrize(
    "place",
    [{}, {"SLURM_STEP_ID": "4294967290"}, {"SLURM_STEP_NUM_NODES": "2", "SLURM_PTY_PORT": "40000"}],
    ids=["batch script", "salloc", "srun --pty bash"],
)
def test_without_srun_a_job_does_not_wait_for_the_allocations_other_nodes(place, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {"SLURM_NNODES": "2", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "a,b"} | place)
    assert find_nodes() == Nodes() and "srun" in caplog.text
    assert find_nodes(rank=1, endpoint="a:29500") == Nodes(2, 1, "a", 29500)


def test_nodes_that_were_given_different_commands_are_told_apart(recipe):
    first, second = (Assignment(plan_of(recipe, n), {"lora.rank": n, "--resume": False}) for n in (1, 2))
    assert second.differences(first) == ["lora.rank", "--nproc"]


def test_every_node_starts_again_with_a_leaner_plan_if_loading_runs_out_of_memory(recipe, free_port, caplog):
    def work(engine, ranks):
        assert engine.kernels == {}
        return engine.plan

    leaner = leaner_plan(plan_of(recipe, 2))
    assert outcomes_of_two_nodes(work, recipe, free_port, "TightRank") == [leaner, leaner]
    assert "Out of memory with recompute none" in caplog.text and leaner.choices() in caplog.text


def test_running_out_of_memory_later_gives_the_plans_advice_on_every_node(recipe, free_port, caplog):
    def work(engine, ranks):
        assert engine.kernels == {}
        ranks.submit("run_out_of_memory").result()

    for _, message in outcomes_of_two_nodes(work, recipe, free_port):
        assert memory_advice(plan_of(recipe, 2)) in message and "Traceback" not in message
    assert "Starting again" not in caplog.text


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[07-09,12],cpu1", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1-2]n[01-04].ib", "r1n01.ib")]
)
def test_slurm_names_the_nodes_unless_flags_do(hosts, first, monkeypatch):
    slurm = {"SLURM_STEP_NUM_NODES": "4", "SLURM_NODEID": "3", "SLURM_STEP_NODELIST": hosts, "SLURM_JOB_ID": "51234"}
    monkeypatch.setattr(os, "environ", slurm)
    assert find_nodes() == Nodes(4, 3, first, 21234)
    assert find_nodes(2, 0, "head:29500") == Nodes(2, 0, "head", 29500)
    assert find_nodes(1) == Nodes()


@pytest.mark.parametrize(
    ("flags", "named"),
    [((2, None, None), ["--node-rank", "--rdzv-endpoint"]), ((2, 2, "a:1"), ["--node-rank"]),
     ((2, 0, "head"), ["--rdzv-endpoint"]), ((None, 1, "a:1"), ["--node-rank"])],
)  # fmt: skip
def test_incomplete_node_flags_are_refused(flags, named, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(InputError) as refusal:
        find_nodes(*flags)
    assert [problem.partition(":")[0] for problem in refusal.value.problems] == named
