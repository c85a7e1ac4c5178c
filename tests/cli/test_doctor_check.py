"""`lorafit doctor --check` passes on a sound machine, and reports each fault that is planted, in its own row."""

import os
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lorafit.backends.adapter import AdapterState
from lorafit.backends.megatron import attention
from lorafit.cli import doctor
from lorafit.doctor import runner
from lorafit.doctor.checks import MODELS, TrainingCheck, checks_for
from lorafit.doctor.rank import kernel_rows
from lorafit.doctor.training import TrainingChecker, save_model
from lorafit.kernels import check as kernel_check
from lorafit.plan.gpus import Gpu
from lorafit.plan.layout import Layout
from tests.commands import invoke


def table(output):
    rows = re.findall(r"^  (\S.*?)  +(ok|FAILED|not run)\b *(.*)$", output.partition("\nChecks on")[2], re.MULTILINE)
    return {check: (result, detail) for check, result, detail in rows}


def plant(monkeypatch, rank):
    monkeypatch.setattr(runner, "RANK", f"tests.cli.faulty_ranks:{rank}")
    monkeypatch.setattr(runner, "_variables", lambda _: {})  # so the fork server can start them
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture(scope="module")
def checker(tmp_path_factory, world):
    folder = tmp_path_factory.mktemp("models")
    for name in MODELS:
        save_model(name, folder / name)
    return TrainingChecker(folder, world)


@pytest.mark.vllm
def test_a_sound_machine_passes_and_keeps_no_files(vllm, monkeypatch, tmp_path):
    (tmp_path / "vllm").symlink_to(vllm)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = invoke("doctor", "--check", "--nproc", 1)
    rows = table(result.output)
    assert result.exit_code == 0, result.output
    assert {result for result, _ in rows.values()} == {"ok"}
    assert {name.split()[0] for name in rows} == {"kernel", "megatron", "fsdp2", "vLLM"}
    assert not list(tmp_path.glob("lorafit-check-*"))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_a_crash_on_one_rank_fails_its_row_and_no_other(monkeypatch):
    plant(monkeypatch, "CrashesAtPipeline")
    monkeypatch.setattr(runner, "vllm_executable", lambda _: None)
    result = invoke("doctor", "--check", "--nproc", 2)
    rows = table(result.output)
    assert result.exit_code == 1
    assert "Ready to train" not in result.output
    state, detail = rows.pop("megatron dense float32 pipeline=2")
    assert state == "FAILED"
    assert detail == "Rank 1 failed: RuntimeError: planted [red]\\x1b[2J"
    assert rows.pop("vLLM sync") == ("not run", "vLLM is not installed")
    assert {result for result, _ in rows.values()} == {"ok"}, result.output
    assert all(any(f"{axis}=2" in name for name in rows) for axis in ("data", "tensor", "context", "expert"))
    assert "Traceback" in Path(re.search(r"is in (.*)", result.output)[1]).read_text()


@pytest.mark.parametrize(
    ("rank", "patience", "cause"), [("Dies", 420, "Rank 0 was killed by SIGKILL."), ("Hangs", 2, "no result in 2 s")]
)
def test_ranks_that_die_or_hang_as_they_start_are_reported_once(monkeypatch, tmp_path, rank, patience, cause):
    plant(monkeypatch, rank)
    monkeypatch.setattr(runner, "PATIENCE", patience)
    first, *others = runner.run_on_ranks(list(checks_for(1, None)), 1, tmp_path)
    assert first[:2] == ("starting the ranks", "FAILED") and first.detail.startswith(cause)
    assert {row.result for row in others} == {"not run"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_gradient_fails_though_the_first_loss_is_right(checker, monkeypatch, dtype):
    check, rotate = TrainingCheck("dense", Layout(), dtype=dtype), attention.rotate
    # The full length is for a GPU's kernels, and takes many a CPU a minute in bf16.
    monkeypatch.setattr("lorafit.doctor.training.LONG", 150)
    assert checker.run(check)[0].result == "ok"
    error = 1e-3 if dtype == "float32" else 0.1
    monkeypatch.setattr(attention, "rotate", lambda x, *rest: rotate(x + error * (x - x.detach()), *rest))
    assert checker.run(check)[0].result == "FAILED"


def test_a_wrong_kernel_fails_its_row_and_the_next_kernel_is_checked(world, monkeypatch, tmp_path):
    fill = kernel_check.spare_copy
    monkeypatch.setattr(kernel_check, "spare_copy", lambda stored, down, up: fill(stored, -down, -up))
    rows = {" ".join(row.check.split()[1:3]): row for row in kernel_rows(tmp_path, world)}
    assert [name for name, row in rows.items() if row.result != "ok"] == ["lora widened"]
    assert rows["lora widened"].detail.startswith("rank 0: it differs from its formula")
    assert "lora plain" in rows


def test_a_wrong_update_fails(checker, monkeypatch):
    update = AdapterState.update
    monkeypatch.setattr(AdapterState, "update", lambda self, lr, scale: update(self, lr * 1.001, scale))
    assert checker.run(TrainingCheck("dense", Layout()))[0].result == "FAILED"


def test_no_choice_of_experts_is_near_enough_to_a_tie_for_a_device_to_round_it_otherwise(checker, monkeypatch):
    gaps, load = [], AutoModelForCausalLM.from_pretrained

    def note(router, inputs, _):
        best = (inputs[0].flatten(0, -2) @ router.weight.T).topk(3).values
        gaps.append((best[:, 1] - best[:, 2]).min().item())

    def watched(*args, **kwargs):
        model = load(*args, **kwargs)
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(note)
        return model

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", watched)
    assert checker.run(TrainingCheck("experts", Layout()))[0].result == "ok"
    assert min(gaps) > 2e-5


def test_a_gpu_is_also_checked_as_it_trains():
    names = [check.name for check in checks_for(4, "bfloat16")]
    assert len(set(names)) == len(names)
    assert "megatron dense float32 tensor=2 pipeline=2" in names
    assert "megatron MoE float32 data=2 tensor=2 expert=4" in names
    assert {"megatron dense bfloat16 compiled data=4", "megatron MoE bfloat16 compiled data=4"} < set(names)


def test_ranks_that_cannot_be_used_are_refused(monkeypatch):
    result = invoke("doctor", "--nproc", 2)
    assert result.exit_code == 2
    assert "--nproc has no effect without --check" in result.output
    monkeypatch.setattr(doctor, "find_gpus", lambda: [Gpu("NVIDIA H100", 79.1, 90)])
    result = invoke("doctor", "--check", "--nproc", 2)
    assert result.exit_code == 2
    assert "2 ranks need a GPU each, and this machine shows 1" in result.output
