"""`lorafit export-adapter`, and merging."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from lorafit.adapters.merge import merged_tensors
from lorafit.cli.main import app
from lorafit.models.weights import base_tensors
from lorafit.runs.checkpoint import FORMAT_VERSION, Manifest, write_checkpoint
from lorafit.runs.fingerprint import model_fingerprint
from tests.fsdp2.families import save_family
from tests.reference import base_model, make_trainer, random_adapter, random_batch, reference_logprobs
from tests.tokenizer import TEMPLATE, save_tiny_tokenizer
from tests.weights.fp8 import save_as_fp8


def save_step(world, base, run, step=1, **sections):
    """A checkpoint with a random adapter; returns its log-probs."""
    trainer = make_trainer(world, base, **sections)
    trainer.load_adapter(random_adapter(trainer.spec, seed=step).items())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        step=step,
        progress={},
        score=None,
        fingerprints={"model.path": model_fingerprint(base)},
        config=trainer.plan.config,
        spec=trainer.spec,
    )
    write_checkpoint(run / "checkpoints" / f"step-{step:06d}", manifest, trainer.state())
    return trainer.logprobs(random_batch())


def export(*arguments, status=0):
    result = CliRunner().invoke(app, ["export-adapter", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@torch.no_grad()
def assert_gives(model, logprobs, tolerance=1e-4):
    torch.testing.assert_close(reference_logprobs(model, random_batch()), logprobs, rtol=0, atol=tolerance)


def test_a_run_gives_its_last_step_and_a_checkpoint_its_own(world, tiny, tmp_path):
    base = shutil.copytree(tiny("qwen3"), tmp_path / "base")
    save_tiny_tokenizer(base)
    first, last = (save_step(world, base, tmp_path / "run", step, lora={"type": "fused"}) for step in (1, 2))
    for source, expected in ((tmp_path / "run", last), (tmp_path / "run/checkpoints/step-000001", first)):
        output = tmp_path / "out" / source.name
        export(source, "--output", output)
        assert_gives(AutoPeftModelForCausalLM.from_pretrained(output).cpu(), expected)
        assert AutoTokenizer.from_pretrained(output).chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama3", {}),  # tied
        ("llama2", {"lora": {"dora": True}}),
        ("mixtral", {"lora": {"rslora": True, "expert_rank": 2, "type": "fused"}}),
        ("deepseek_v3", {}),
        ("qwen3", {"model": {"quantize": "nf4"}, "lora": {"target_modules": ["q_proj"]}}),
    ],
)
def test_transformers_loads_the_merged_model_and_it_is_the_trained_one(world, tiny, tmp_path, family, sections):
    if "model" in sections:
        pytest.importorskip("bitsandbytes")
    base, merged = tmp_path / "base", tmp_path / "merged"
    base_model(tiny(family)).save_pretrained(base, max_shard_size="200KB")
    save_tiny_tokenizer(base)
    expected = save_step(world, base, tmp_path / "run", **sections)
    export(tmp_path / "run", "--output", merged, "--merge")
    assert_gives(base_model(merged), expected)
    assert {file.name for file in merged.iterdir()} == {file.name for file in base.iterdir()}
    assert len(list(merged.glob("*.safetensors"))) > 1


def test_a_multimodal_model_merges_and_keeps_its_vision_tower(world, tmp_path):
    base = save_family(tmp_path / "base", "gemma3")
    expected = save_step(world, base, tmp_path / "run", backend="fsdp2", lora={"target_modules": ["layers.1"]})
    export(tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    assert_gives(base_model(tmp_path / "merged"), expected)
    assert dict(base_tensors(tmp_path / "merged")).keys() == dict(base_tensors(base)).keys()
    export(tmp_path / "run", "--output", tmp_path / "adapter")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").cpu(), expected)


def test_an_fp8_base_merges_to_plain_bf16(world, tiny, tmp_path):
    meant = save_as_fp8(tiny("qwen3"), tmp_path / "base")
    save_step(world, tmp_path / "base", tmp_path / "run", lora={"target_modules": ["q_proj"]})
    export(tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.bfloat16).state_dict()
    changed = [name for name, weight in meant.items() if not torch.equal(merged[name], weight.bfloat16())]
    assert changed == [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merging_again_and_again_sums_in_fp32_and_leaves_the_base_alone(world, tiny, dtype):
    spec = make_trainer(world, tiny("llama3"), lora={"target_modules": ["v_proj"]}).spec
    base = {name: weight.to(dtype) for name, weight in load_file(tiny("llama3") / "model.safetensors").items()}
    before, adapter = {name: weight.clone() for name, weight in base.items()}, random_adapter(spec)
    for _ in range(100):
        merged = dict(merged_tensors(base.items(), spec, adapter, only_adapted=True))
    torch.testing.assert_close(base, before, rtol=0, atol=0)
    assert list(merged) == [f"{module}.weight" for module in spec.sites]
    for module, site in spec.sites.items():
        exact = base[f"{module}.weight"] + site.scale * adapter[site.b_name].double() @ adapter[site.a_name].double()
        spacing = 2**-7 if dtype == torch.bfloat16 else 0  # stochastic rounding gives either neighbour
        torch.testing.assert_close(merged[f"{module}.weight"].double(), exact, rtol=spacing, atol=1e-6)


def test_a_moved_base_is_found_and_another_is_refused(world, tiny, tmp_path):
    base, run, output = shutil.copytree(tiny("qwen3"), tmp_path / "base"), tmp_path / "run", tmp_path / "out"
    expected = save_step(world, base, run)
    moved = base.rename(tmp_path / "moved")
    assert "--model" in export(run, "--output", output, status=2)
    assert "is not the model" in export(run, "--output", output, "--merge", "--model", tiny("llama2"), status=2)
    assert not output.exists()
    export(run, "--output", output, "--merge", "--model", moved)
    assert_gives(base_model(output), expected)


def test_nothing_is_overwritten(world, tiny, tmp_path):
    save_step(world, tiny("qwen3"), tmp_path / "run")
    assert "not an empty folder" in export(tmp_path / "run", "--output", tmp_path / "run", status=2)
    assert "holds no checkpoint" in export(tmp_path, "--output", tmp_path / "out", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
