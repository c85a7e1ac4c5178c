from importlib import metadata

import torch

from lorafit.doctor import environment
from lorafit.plan.gpus import Gpu
from tests.commands import invoke


def with_versions(monkeypatch, **versions):
    """As if these were installed; None is for one that is not."""
    real = metadata.version

    def version(name):
        if (found := versions[name] if name in versions else real(name)) is None:
            raise metadata.PackageNotFoundError(name)
        return found

    monkeypatch.setattr(metadata, "version", version)


def test_a_sound_install_is_ready_and_told_of_its_missing_extras(monkeypatch):
    with_versions(monkeypatch, vllm=None)
    result = invoke("doctor")
    assert result.exit_code == 0, result.output
    assert metadata.version("megatron-core") in result.output
    assert "For fast GRPO rollouts: " in result.output
    assert result.output.endswith("Ready to train.\n")


def test_missing_and_unsupported_packages_are_named_with_their_commands(monkeypatch):
    with_versions(monkeypatch, transformers="4.40.0", datasets=None)
    result = invoke("doctor")
    assert result.exit_code == 1
    assert "4.40.0, but lorafit needs" in result.output
    assert "To mend: datasets, transformers." in result.output
    assert sum(" install " in line and "'datasets" in line for line in result.output.splitlines()) == 1


def test_a_gpu_that_torch_cannot_use_is_a_fault(monkeypatch):
    monkeypatch.setattr(environment, "find_gpus", lambda: [Gpu("NVIDIA H100", 79.1)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = invoke("doctor")
    assert result.exit_code == 1
    assert "NVIDIA H100, 79.1 GiB" in result.output
    assert "cannot use the GPUs" in result.output


def test_every_extra_that_a_user_needs_is_reported():
    offered = set(metadata.metadata("lorafit").get_all("Provides-Extra"))
    assert offered - {"dev", "benchmark", "bridge"} == set(environment.EXTRAS)


def test_a_copy_that_is_not_installed_still_reports_its_machine(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    result = invoke("doctor")
    assert result.exit_code == 0
    assert "runs from its source, not installed" in result.output
