"""A machine on which a run would not start, or would miss its GPUs, is refused before anything is downloaded."""

import ctypes
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from lorafit.engine.launch import launcher
from lorafit.engine.launch.worker import _require_gpu
from lorafit.errors import InputError
from lorafit.plan import gpus, requirements
from tests.commands import invoke
from tests.plan.shapes import SHAPES, plan_for, problems_of

MODEL = "Qwen3-0.6B"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "mock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("mock_libcuda.c")], check=True)
    return ctypes.CDLL(path)


@pytest.fixture
def driver(library, monkeypatch):
    """Gives this machine a driver, and a torch for CUDA 13. Only the plan sees them."""

    def install(cuda=13000, capability=90, status=0, torch_cuda="13.0"):
        for name, value in {"CUDA": cuda, "CAPABILITY": capability, "STATUS": status}.items():
            monkeypatch.setenv(f"MOCK_{name}", str(value))
        monkeypatch.setattr(requirements, "torch_cuda", lambda: torch_cuda)
        forget()

    def forget():
        gpus.find_driver.cache_clear()
        gpus.find_gpus.cache_clear()

    real = ctypes.CDLL
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, **more: library if name == "libcuda.so.1" else real(name, **more))
    yield install
    forget()


def test_torchs_cuda_is_read_without_importing_it():
    assert requirements.torch_cuda() == torch.version.cuda


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cuda": 12080}, "only up to CUDA 12.8, so torch cannot use the GPUs. Update the driver to version 580"),
        ({"cuda": 12080}, "or install the torch that is built for CUDA 12.6"),
        ({"torch_cuda": None}, "its torch is built without CUDA"),
        ({"capability": 70}, "no kernels for the Mock card (sm_70)"),
        ({"status": 803}, "driver did not start (CUDA error 803)"),
    ],
)
def test_gpus_that_torch_cannot_use_stop_the_run_before_the_download(driver, monkeypatch, tmp_path, settings, message):
    driver(**settings)
    monkeypatch.setattr(launcher, "model_folder", lambda *_: pytest.fail("it went on to the download"))
    result = invoke("sft", "--model", SHAPES / MODEL, "--data", __file__, "--output", tmp_path / "run")
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())
    assert "tokens/s" not in result.output
    assert plan_for(MODEL, gpu="H100").gpu  # a plan for another machine does not depend on this one


@pytest.mark.parametrize("settings", [{}, {"cuda": 12020, "torch_cuda": "12.6", "capability": 70}])
def test_any_driver_of_torchs_major_version_will_do(driver, settings):
    driver(**settings)
    assert plan_for(MODEL).gpu.name == "Mock card"


def test_the_cpu_is_used_where_no_gpu_is_there_or_shown(driver, monkeypatch):
    driver(status=100)
    assert plan_for(MODEL).gpu is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    driver(status=803)
    assert plan_for(MODEL).gpu is None


def test_a_rank_whose_torch_misses_the_gpu_for_any_other_reason_stops(driver, monkeypatch):
    driver()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"shows a Mock card, but torch .* cannot use it"):
        _require_gpu(plan_for(MODEL))


def test_a_missing_compiler_or_header_is_refused_where_kernels_are_built(driver, monkeypatch, tmp_path):
    driver()
    monkeypatch.delenv("CC", raising=False)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert problems_of(MODEL)[0].startswith("train.compile: needs a compiler (apt install gcc)")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert problems_of(MODEL)[0].startswith("train.compile: needs Python.h (apt install python3.")
    assert plan_for(MODEL, "train.compile=false").gpu
    assert "Python.h" in problems_of(MODEL, "train.compile=false grpo.reward=gsm8k rollout.engine=vllm")[0]
    report = invoke("doctor")
    assert report.exit_code == 1 and "Python.h" in report.output


def test_another_system_is_refused(monkeypatch):
    monkeypatch.setattr(requirements.platform, "system", lambda: "Darwin")
    assert "only on Linux" in problems_of(MODEL)[0]
