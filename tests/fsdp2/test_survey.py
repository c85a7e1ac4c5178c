"""From config.json alone, a family on fsdp2 gets its targets checked and its weights counted."""

import math

import pytest
from transformers import AutoConfig

from lorafit.api.planning import checked_plan
from lorafit.backends.build import model_projections
from lorafit.config.load import load_draft
from lorafit.errors import InputError
from lorafit.plan.weights import parameter_count
from tests.plan.shapes import SHAPES
from tests.plan.test_memory import assert_close_and_not_too_low, compare, on_cpu  # noqa: F401
from tests.published import published_model, save_published

GEMMA4 = SHAPES / "gemma-4-26B-A4B"


def plan(folder, *overrides, gpu_memory=None):
    draft = load_draft(None, ["backend=fsdp2", *overrides], {"model.path": str(folder), "data.train": __file__})
    return checked_plan(draft, 1, gpu_memory).plan


def default_config(folder, family):
    AutoConfig.for_model(family).save_pretrained(folder)
    return folder


def test_gemma_4_has_its_published_size_and_is_refused_where_it_cannot_fit():
    assert parameter_count(plan(GEMMA4, "lora.target_modules=experts").sizes) == pytest.approx(25.2e9, rel=0.01)
    with pytest.raises(InputError, match="Memory: training needs"):
        plan(GEMMA4, gpu_memory=24)


@pytest.mark.parametrize(("family", "count"), [("opt", 125e6), ("mamba", 159e6)])
def test_a_family_that_names_its_sizes_otherwise_has_an_estimate(tmp_path, family, count):
    assert parameter_count(plan(default_config(tmp_path, family)).sizes) == pytest.approx(count, rel=0.02)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_edge"])
def test_gemmas_specs_have_the_models_projections_and_weights(tmp_path, family):
    shape = plan(save_published(tmp_path, family)).shape
    assert set(shape.projections()) == set(model_projections(tmp_path, trust_remote_code=False)[0])
    assert shape.tables() == model_projections(tmp_path, trust_remote_code=False)[1]
    weights = published_model(tmp_path).get_decoder().num_parameters()
    assert sum(math.prod(size) for _, size in shape.weights()) == pytest.approx(weights, rel=0.02)


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_edge"])
def test_gemmas_estimate_is_near_the_measured_peak(on_cpu, tmp_path, family, recompute):  # noqa: F811
    sizes = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 448, "head_dim": 32}
    folder = save_published(tmp_path, family, **sizes | ({} if family == "gemma3" else {"global_head_dim": 64}))
    assert_close_and_not_too_low([compare(on_cpu, folder, [f"recompute.granularity={recompute}"])])


def test_a_family_without_specs_has_its_targets_checked(tmp_path):
    with pytest.raises(InputError, match=r"'q_proj' matches no projection.*qkv_proj"):
        plan(default_config(tmp_path, "phi3"), "lora.target_modules=q_proj")


def test_a_target_that_a_layer_lacks_is_refused():
    with pytest.raises(InputError, match=r"'layers\.5\.v_proj' matches no projection"):  # its keys are its values
        plan(GEMMA4, "lora.target_modules=[layers.4.v_proj,layers.5.v_proj]")


def test_targets_have_the_names_that_the_checkpoint_will_have(tmp_path):
    assert plan(default_config(tmp_path, "phimoe"), "lora.target_modules=block_sparse_moe.experts.*.w1").sizes.experts


def test_a_model_that_can_take_no_adapter_is_refused(tmp_path):
    with pytest.raises(InputError, match="gpt2 have no nn"):
        plan(default_config(tmp_path, "gpt2"))
