"""Merging into 16-bit weights keeps small updates, and gives the same bits however a weight is cut."""

import pytest
import torch

from lorafit.adapters import merge
from lorafit.adapters.merge import merge_block, merged_tensors, round_stochastically
from lorafit.adapters.spec import AdapterSpec, Projection, Site

ROWS, COLUMNS, RANK = 512, 768, 4
MODULE = "model.layers.0.mlp.up_proj"
SITE = Site(Projection(MODULE, COLUMNS, ROWS), RANK, 2.0, MODULE)
SPEC = AdapterSpec({MODULE: SITE}, RANK, alpha=8)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def small_update(dtype, size):
    """The factors are small multiples of powers of two, so their product is exact in any order of summing."""
    generator = torch.Generator().manual_seed(0)
    weight = (0.02 * torch.randn(ROWS, COLUMNS, generator=generator)).to(dtype)
    a, b = (torch.randint(-4, 5, shape, generator=generator) / 8 for shape in [(RANK, COLUMNS), (ROWS, RANK)])
    return weight, a, b * size


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2**-17), (torch.float16, 2**-20)])
def test_a_small_update_keeps_its_effect_where_rounding_to_the_nearest_loses_it(dtype, size):
    weight, a, b = small_update(dtype, size)
    update = SITE.scale * b @ a

    def kept(merged):
        return ((merged.float() - weight.float()) * update).sum() / update.square().sum()

    [(_, merged)] = merged_tensors([(f"{MODULE}.weight", weight)], SPEC, {SITE.a_name: a, SITE.b_name: b})
    assert merged.dtype == dtype
    assert kept((weight + update).to(dtype)) < 0.3
    assert 0.95 < kept(merged) < 1.05


@pytest.mark.parametrize("device", DEVICES)
def test_any_block_on_any_device_has_the_bits_of_the_whole(device, monkeypatch):
    weight, a, b = small_update(torch.bfloat16, 2**-14)
    whole = merge_block(SITE, weight, a, b)
    monkeypatch.setattr(merge, "ELEMENTS_AT_ONCE", 10_000)
    for rows in (slice(0, ROWS), slice(37, 300)):
        for columns in (slice(0, COLUMNS), slice(5, 401)):
            block = weight[rows, columns].to(device)
            merged = merge_block(SITE, block, a[:, columns], b[rows], row=rows.start, column=columns.start)
            assert torch.equal(merged.cpu(), whole[rows, columns])


def test_no_update_changes_no_weight_and_a_nan_is_not_hidden():
    weight, a, b = small_update(torch.bfloat16, 0)
    assert torch.equal(merge_block(SITE, weight, a, b), weight)
    cuda_nan = torch.full((8, 8), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(cuda_nan, torch.bfloat16, "weight").isnan().all()


def test_the_noise_is_like_coin_flips_within_a_tensor_and_between_tensors():
    def flips(name):
        halfway = torch.full((ROWS, ROWS), 1 + 2**-8)
        return (round_stochastically(halfway, torch.bfloat16, name).float() - (1 + 2**-8)) * 2**8

    first, second = flips("model.layers.0.mlp.up_proj.weight"), flips("model.layers.1.mlp.up_proj.weight")
    assert first.abs().eq(1).all()
    for products in (first, first * second, first * first.T.roll(1, 0)):
        assert products.mean().abs() < 4 / ROWS
    assert torch.linalg.matrix_norm(first, 2) < 1.1 * 2 * ROWS**0.5  # independent signs give 2 * sqrt(n)
