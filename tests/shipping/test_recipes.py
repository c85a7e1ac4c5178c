"""Every shipped recipe is valid for its model's real shape, on the GPUs that it names."""

import json
import re
from pathlib import Path

import pytest

from lorafit.config.load import load_config, shipped, summary
from tests.commands import invoke
from tests.plan.shapes import SHAPES

COUNTS = {"one": 1, "two": 2, "eight": 8}
USABLE = 0.985  # a card that is sold as 80 GB shows 79.1 GiB


def validate(name, *words):
    config = load_config(shipped()[name])
    models = {"model.path": config.model.path, "distill.teacher": config.distill.teacher}
    shapes = [f"{key}={SHAPES / Path(path).name.removesuffix('-Instruct')}" for key, path in models.items() if path]
    return json.loads(invoke("validate-config", name, *shapes, "--json", *words).output)


def on_its_gpus(name):
    if "on a CPU" in summary(shipped()[name]):
        return []
    count, gib = re.search(r"(\w+)(?: or more)? GPUs? of (\d+) GiB", summary(shipped()[name])).groups()
    return ["--nproc", COUNTS[count.lower()], "--gpu-memory", USABLE * int(gib)]


@pytest.mark.parametrize("name", shipped())
def test_recipe_is_valid_and_fits_where_it_says(name):
    report = validate(name, *on_its_gpus(name))
    assert (report["errors"], report["warnings"]) == ([], [])


def test_the_long_grpo_recipe_of_32b_does_not_fit_on_one_gpu_of_70_gib():
    words = ("parallel.tensor=1", "rollout.tensor=1", "recompute.offload=true", "--nproc", 1, "--gpu-memory", 70)
    (error,) = validate("grpo-qwen2.5-32b-16k", *words)["errors"]
    assert error.startswith("Memory:")


def test_the_two_tulu_recipes_differ_only_in_backend():
    megatron, fsdp2 = (load_config(shipped()[f"sft-llama3.1-8b-tulu3-{name}"]) for name in ("megatron", "fsdp2"))
    assert {key for key, value in megatron if value != getattr(fsdp2, key)} == {"backend", "output_dir"}


def test_recipes_are_listed():
    output = invoke("recipes").output
    assert all(name in output for name in shipped())


@pytest.mark.parametrize("name", shipped())
def test_a_copy_brings_the_files_that_it_names(name, tmp_path):
    assert invoke("recipes", name, "--output", tmp_path / "mine").exit_code == 0
    config = load_config(tmp_path / "mine" / f"{name}.yaml")  # which refuses a missing file
    assert str(shipped()[name].parent) not in config.model_dump_json()


def test_a_copy_never_overwrites_an_edit(tmp_path):
    copy = tmp_path / "sft-quickstart.yaml"
    for _ in range(2):
        assert invoke("recipes", "SFT-quickstart.yaml", "--output", tmp_path).exit_code == 0
    copy.write_text("mine")
    result = invoke("recipes", "sft-quickstart", "--output", tmp_path)
    assert (result.exit_code, copy.read_text()) == (2, "mine")
    assert "exists and differs" in result.output
    assert invoke("recipes", "sft-quickstart", "--output", copy).exit_code == 2


def test_a_misspelt_name_gets_the_nearest():
    result = invoke("recipes", "sft-quikstart")
    assert result.exit_code == 2
    assert "Did you mean sft-quickstart?" in result.output
