"""Attention equals its formula in float64, in value and gradient, by every kernel and on every shape of pack."""

import numpy as np
import pytest
import torch

from lorafit.kernels import attention_schedule, choice
from lorafit.kernels.attention import attention
from lorafit.kernels.attention_schedule import cudnn_length, schedule
from lorafit.kernels.check import FLAT, TREE, dense_attention
from tests.kernels import cuda_attention

CPU, HOPPER = torch.device("cpu"), ("cudnn", "flash", "efficient", "plain")
ERROR = {torch.float32: 1e-5, torch.bfloat16: 1e-2}  # relative, in norm
PACKS = {
    "flat": (FLAT, None),
    "flat_window": ((5, -1, 595, -1), 70),
    "tree": (TREE, None),
    "tree_window": (TREE, 70),  # it reaches back through two forks
    "tree_narrow_window": (TREE, 2),
    "long_branch": ((300, -1, 290, 279, 33, 400), None),
    "parent_comes_later": ((90, 119, 40, -1, 7, 50), None),
    "single_tokens": ((1, -1, 1, 0, 1, 0, 1, 2), None),
}
MIXED = {
    "one_sequence": (1024, -1),
    "one_padded_sequence": (1030, -1),
    "long_and_short": (1100, -1, 1030, -1, 90, -1, 3, -1),
    "tree": (1100, -1, 1030, 99, 70, 1099, 20, -1),
    "one_token_after_a_long_run": (1024, -1, 1, 1000, 1, 1010),
}
KERNELS = [
    ("cudnn", torch.bfloat16),
    ("flash", torch.bfloat16),
    ("efficient", torch.bfloat16),
    ("efficient", torch.float32),
    ("plain", torch.float32),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A GPU, or a CPU that takes the routes of an H100."""
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    monkeypatch.setattr(choice, "capability_of", lambda _device: 90)
    with cuda_attention.on_the_cpu():
        yield CPU


def check(device, dtype, runs, window=None, kernel=None, heads=(4, 2), sizes=(32, 32)):
    torch.manual_seed(0)
    runs, widths = torch.tensor(runs), (heads[0] * sizes[0], heads[1] * sizes[0], heads[1] * sizes[1])
    product = torch.randn(int(runs[::2].sum()), sum(widths), device=device, dtype=dtype)

    def results(function, product, **more):
        parts = product.requires_grad_().split(widths, dim=1)  # views, as a layer's are
        q, k, v = (x.unflatten(1, (count, -1)) for x, count in zip(parts, (*heads, heads[1]), strict=True))
        out = function(q, k, v, runs, sizes[0] ** -0.5, window, **more)
        torch.manual_seed(1)
        return out, *torch.autograd.grad(out, parts, torch.randn(out.shape, device=device, dtype=dtype).to(out.dtype))

    exact = results(dense_attention, product.double())
    for name, found, wanted in zip(["out", *"qkv"], results(attention, product, kernel=kernel), exact, strict=True):
        assert (found - wanted).norm() <= ERROR[dtype] * wanted.norm(), name


def calls(runs, window=None, kernels=HOPPER):
    return schedule(np.array(runs, np.int64).tobytes(), window, kernels, CPU).calls


def test_the_formula_on_a_tree_is_torchs_attention_on_each_path():
    q, k, v = torch.randn(3, 9, 2, 4, dtype=torch.float64)
    found = dense_attention(q, k, v, torch.tensor([4, -1, 2, 1, 1, 4, 2, -1]), 0.5)
    for path in ([0, 1, 2, 3], [0, 1, 4, 5], [0, 1, 4, 6], [7, 8]):
        inputs = (x[path].transpose(0, 1) for x in (q, k, v))
        wanted = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.5)
        torch.testing.assert_close(found[path], wanted.transpose(0, 1))


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("dtype", ERROR, ids=str)
def test_on_a_cpu(dtype, pack):
    check(CPU, dtype, *PACKS[pack])


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize(("kernel", "dtype"), KERNELS, ids=str)
def test_each_kernel_of_a_gpu(device, kernel, dtype, pack):
    if kernel not in choice.usable("attention", device, dtype, 32):
        pytest.skip(f"this card has no {kernel}")
    check(device, dtype, *PACKS[pack], kernel=kernel)


@pytest.mark.parametrize("pack", MIXED)
def test_packs_that_take_several_kernels(device, pack):
    heads, sizes = ((8, 2), (128, 128)) if device.type == "cuda" else ((2, 1), (8, 8))
    check(device, torch.bfloat16, MIXED[pack], heads=heads, sizes=sizes)


@pytest.mark.parametrize("sizes", [(32, 16), (32, 48), (192, 128), (512, 512), (20, 20)], ids=str)
def test_heads_of_any_size(device, sizes):
    check(device, torch.bfloat16, TREE, heads=(2, 1), sizes=sizes)


def test_a_wide_tree_copies_its_keys_a_bounded_number_at_a_time(device):
    runs = (400, -1, *[3, 399] * 60)
    assert [len(call.keys) for call in calls(runs)] == [8057, 8060, 8060, 403]
    check(device, torch.bfloat16, runs, heads=(2, 1))


def test_a_window_bounds_the_keys_that_are_copied():
    (call,) = calls((4000, -1, 10, 3999), window=64)
    assert len(call.keys) == 4000 + 63 + 10


def test_short_sequences_do_not_take_long_ones_from_cudnn():
    found = calls((3000, -1, 1025, -1, 500, -1, 20, -1))
    assert [(call.kernel, call.rows.stop) for call in found] == [("cudnn", 3000), ("cudnn", 4025), ("flash", 4545)]


def test_a_long_branch_of_a_short_prefix_stays_on_cudnn():
    assert [call.kernel for call in calls((4000, -1, 3000, 99, 1500, 3999))] == ["cudnn", "cudnn", "flash"]


@pytest.mark.parametrize("runs", [(4096, -1), (200, -1) * 20], ids=["long", "short"])
def test_one_sequence_or_a_flat_pack_is_one_call_with_no_copy(runs):
    (call,) = calls(runs)
    assert call.rows == call.queries == call.keys == slice(0, sum(runs[::2]))


def test_cudnn_pads_little_and_builds_few_plans():
    lengths = np.arange(1024, 32769)
    padded = np.array([cudnn_length(length) for length in lengths.tolist()])
    assert (padded >= lengths).all() and (padded < 1.125 * lengths).all() and len(set(padded)) < 80
    assert all(cudnn_length(length) == length for length in set(padded.tolist()))


@pytest.mark.parametrize(("kernel", "window"), [("plain", None), ("plain", 700), ("cpu_flash", 700)])
def test_no_mask_or_score_is_tokens_by_tokens(kernel, window):
    found = calls((2048, -1, 2048, 999), window, (kernel, "plain"))
    assert max(call.rows.stop - call.rows.start for call in found) == attention_schedule.MASK_ROWS


def test_layers_share_a_packs_schedule():
    schedule.cache_clear()
    x = q = torch.randn(256, 2, 8, requires_grad=True)
    for _ in range(3):
        x = attention(x, q, q, torch.tensor(TREE), 1.0)
    x.sum().backward()
    assert schedule.cache_info().misses == 1
