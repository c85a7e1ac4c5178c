"""The check before step 1 passes right kernels, and makes a wrong one give way."""

import pytest
import torch

from lorafit.adapters.resolve import adapter_spec
from lorafit.api.planning import plan_recipe
from lorafit.backends import kernel_check
from lorafit.backends.build import load_base
from lorafit.backends.kernel_check import check_kernels, choose_kernels
from lorafit.config.engine import LoraConfig
from lorafit.config.load import load_config
from lorafit.config.schema import OptimizerConfig
from lorafit.errors import RunError
from lorafit.kernels import check, choice, experts
from lorafit.kernels.attention import KERNELS
from tests.reference import check_training


@pytest.fixture
def plan(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_check, "cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr(choice, "rejected", set())

    def make(family="qwen3", *keys):
        keys = [f"model.path={tiny(family)}", f"data.train={__file__}", "train.compile=false", *keys]
        return plan_recipe(load_config(None, keys), 1)

    return make


def best_attention(world):
    return choice.usable("attention", world.device, torch.float32, 32)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_the_first_choices_pass(world, plan, family, dtype):
    findings = check_kernels(plan(family, f"model.dtype={dtype}"), world.device)
    assert [each for each in findings if each.problem] == []
    assert {each.operation for each in findings} >= {"attention", "lora", "logprobs"}
    assert ("grouped_lora" in {each.operation for each in findings}) == (family == "deepseek_v3")


def wrong_gradient(kernel):
    return kernel._replace(backward=lambda *args: (grads := kernel.backward(*args))[:2] + (1.01 * grads[2],))  # noqa: RUF005


def crashing(kernel):
    def forward(*_):
        raise RuntimeError("no kernel image is available\nfor this device")

    return kernel._replace(forward=forward)


@pytest.mark.parametrize(("spoil", "said"), [(wrong_gradient, "by 0.01"), (crashing, "no kernel image")])
def test_a_wrong_kernel_gives_way_and_training_is_right(world, plan, tiny, tmp_path, monkeypatch, caplog, spoil, said):
    name = best_attention(world)
    monkeypatch.setitem(KERNELS, name, spoil(KERNELS[name]))
    line = choose_kernels(plan("qwen3", "model.dtype=float32"), world)["attention"]
    assert line.startswith(f"not {name} (") and said in line and line.endswith(", plain")
    assert f"The {name} kernel for attention gives way" in caplog.text
    check_training(world, tiny("qwen3"), tmp_path)


def test_a_stale_spare_part_gives_way(world, plan, monkeypatch):
    monkeypatch.setattr(check, "spare_copy", lambda *_: lambda: None)
    assert choose_kernels(plan(), world)["lora"].startswith("not widened")
    assert choice.usable("lora", world.device, torch.float32) == ["plain"]


def test_garbage_in_an_idle_experts_gradient_is_found(world, plan, monkeypatch):
    def unwritten(grad, x, ends, kernel, real=experts._weight_gradient):
        return real(grad, x, ends, kernel).masked_fill((ends.diff(prepend=ends[:1] * 0) == 0)[:, None, None], torch.nan)

    monkeypatch.setattr(experts, "_weight_gradient", unwritten)
    with pytest.raises(RunError, match="Even the plain grouped_lora kernel"):
        choose_kernels(plan("qwen3_moe"), world)


def test_a_pass_is_remembered_for_the_same_sizes_only(world, plan, monkeypatch):
    first = choose_kernels(plan(), world)
    monkeypatch.delattr(kernel_check, "check_kernels")
    assert choose_kernels(plan(), world) == first
    with pytest.raises(NameError):
        choose_kernels(plan("mistral"), world)


def test_an_adapter_of_another_rank_has_its_own_kernels_checked(world, plan, monkeypatch):
    trainer, ranks = load_base(plan("qwen3_moe", "lora.rank=4"), world, None), set()
    trainer.kernels = choose_kernels(trainer.plan, world)
    monkeypatch.setattr(check.Check, "_grouped_lora", lambda _, linear, kernel: [ranks.add(linear.rank) or 0])
    for rank, checked in ((4, set()), (24, {24, 48})):
        trainer.add_adapter(adapter_spec(LoraConfig(rank=rank), trainer.projections), OptimizerConfig())
        assert ranks == checked


@pytest.mark.parametrize(
    ("operation", "capability", "dtype", "size", "expected"),
    [
        ("attention", 90, "bfloat16", 128, "cudnn"),
        ("attention", 80, "bfloat16", 256, "flash"),
        ("attention", 90, "bfloat16", 512, "efficient"),
        ("attention", 75, "float32", 128, "efficient"),
        ("grouped", 80, "bfloat16", 64, "triton"),
        ("grouped_lora", 100, "bfloat16", 16, "triton"),
        ("fp8", 80, "bfloat16", 64, "plain"),
    ],
)
def test_the_table_respects_each_kernels_limits(operation, capability, dtype, size, expected):
    assert choice.candidates(operation, capability, dtype, size)[0] == expected
