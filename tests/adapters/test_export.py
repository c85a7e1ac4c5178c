"""`lorafit export-adapter`, and merging."""

import json
import resource
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from lorafit.adapters.merge import merged_tensors
from lorafit.cli.main import app
from lorafit.cli.train import closing_message
from lorafit.config.schema import Config
from lorafit.models.prompting import PROMPTING_FILE
from lorafit.models.weights import base_tensors
from lorafit.runs.checkpoint import FORMAT_VERSION, Manifest, find_checkpoint, write_checkpoint
from lorafit.runs.events import Finished
from lorafit.runs.fingerprint import model_fingerprint
from lorafit.runs.formats import _format_1_fingerprint as format_1_model_fingerprint
from lorafit.runs.score import Result
from tests.fsdp2.families import save_family
from tests.reference import base_model, make_trainer, random_adapter, random_batch, reference_logprobs
from tests.tokenizer import TEMPLATE, save_tiny_tokenizer
from tests.weights.fp8 import save_as_fp8

FORMAT_1 = Path(__file__).parents[1] / "runs/format-1"
ADAPTER = "adapter_model.safetensors"
CONFIG = Config(model={"path": "m"}, data={"train": "d"})


def save_step(world, base, run, step=1, **sections):
    """A checkpoint with a random adapter; returns its log-probs."""
    trainer = make_trainer(world, base, **sections)
    trainer.load_adapter(random_adapter(trainer.spec, seed=step).items())
    manifest = Manifest(
        step=step,
        fingerprints={"model.path": model_fingerprint(base)},
        config=trainer.config.as_recipe(),
        spec=trainer.spec,
    )
    write_checkpoint(run / "checkpoints" / f"step-{step:06d}", manifest, trainer.state())
    return trainer.logprobs(random_batch())


def export(*arguments, status=0):
    result = CliRunner().invoke(app, ["export-adapter", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@torch.no_grad()
def assert_gives(model, logprobs, tolerance=1e-4, batch=None):
    torch.testing.assert_close(reference_logprobs(model, batch or random_batch()), logprobs, rtol=0, atol=tolerance)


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
        merged = dict(merged_tensors(base.items(), spec, adapter))
    torch.testing.assert_close(base, before, rtol=0, atol=0)
    changed = [name for name, weight in base.items() if not torch.equal(merged[name], weight)]
    assert changed == [f"{module}.weight" for module in spec.sites]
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


def test_an_adapters_folder_merges_without_its_run(world, tiny, tmp_path):
    base, adapter = shutil.copytree(tiny("qwen3"), tmp_path / "base"), tmp_path / "run/adapter"
    expected = save_step(world, base, tmp_path / "run")
    export(tmp_path / "run", "--output", adapter)
    assert "is an adapter already" in export(adapter, "--output", tmp_path / "again", status=2)
    export(adapter, "--output", tmp_path / "merged", "--merge")
    twice = export(adapter, "--output", tmp_path / "twice", "--merge", "--model", tmp_path / "merged", status=2)
    assert "before any merge" in twice
    AutoPeftModelForCausalLM.from_pretrained(adapter).save_pretrained(tmp_path / "pefts")
    shutil.rmtree(tmp_path / "run/checkpoints")
    moved = base.rename(tmp_path / "moved")
    for source in ("run", "pefts"):
        output = tmp_path / f"merged from {source}"
        assert "--model" in export(tmp_path / source, "--output", output, "--merge", status=2)
        assert "only its shapes" in export(tmp_path / source, "--output", output, "--merge", "--model", moved)
        assert_gives(base_model(output), expected)
    assert_gives(base_model(tmp_path / "merged"), expected)


def test_nothing_is_overwritten(world, tiny, tmp_path):
    save_step(world, tiny("qwen3"), tmp_path / "run")
    assert "not an empty folder" in export(tmp_path / "run", "--output", tmp_path / "run", status=2)
    assert "holds no checkpoint" in export(tmp_path, "--output", tmp_path / "out", status=2)
    assert "does not exist" in export(tmp_path / "rnu", "--output", tmp_path / "out", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("name", [".", "volume"])
@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch, name, merge):
    (tmp_path / name / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / name)  # as a shell that stands in it
    export(
        FORMAT_1 / "stopped", "--model", FORMAT_1 / "model", "--output", "." if name == "." else tmp_path / name, *merge
    )
    files = (
        {"config.json", "model.safetensors"} if merge else {"README.md", "adapter_config.json", ADAPTER, PROMPTING_FILE}
    )
    assert {path.name for path in Path().iterdir()} == {"lost+found", *files}


def test_a_disk_that_fills_at_the_tokenizer_gives_a_message_and_leaves_nothing(tmp_path):
    base = save_tiny_tokenizer(shutil.copytree(FORMAT_1 / "model", tmp_path / "base"))
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"word{number}" for number in range(10_000)])
    tokenizer.save_pretrained(base)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((base / "tokenizer.json").stat().st_size // 2, limits[1]))
    try:
        message = export(FORMAT_1 / "stopped", "--model", base, "--output", tmp_path / "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out could not be written: File too large" in message and list(tmp_path.iterdir()) == [base]


@pytest.mark.parametrize("base_has_one", [True, False])
def test_exports_stop_where_the_trained_turns_end(tmp_path, base_has_one):
    base = shutil.copytree(FORMAT_1 / "model", tmp_path / "base")
    save_tiny_tokenizer(base, TEMPLATE.replace("eos_token", "'<end>'"), special=["<end>"])
    if base_has_one:
        (base / "generation_config.json").write_text('{"eos_token_id": [7, 2], "temperature": 0.6}')
    for name, flags in (("adapter", []), ("merged", ["--merge"])):
        export(FORMAT_1 / "stopped", "--model", base, "--output", tmp_path / name, *flags)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generation_config
    for generation in (merged, GenerationConfig.from_pretrained(tmp_path / "adapter")):
        assert generation.eos_token_id == [7] * base_has_one + [2, 101]
        assert (generation.temperature == 0.6) == base_has_one
    assert f"--generation-config {tmp_path}/adapter " in closing_message(
        CONFIG, Finished(tmp_path / "adapter", Result(step=1, last_step=1), None, 8, False, True)
    )


@pytest.mark.parametrize("run", ["lr=1e-4", "a,b/run", "-1.5"])
def test_the_serving_command_parses_whatever_the_run_is_named(run):
    adapter = Path("/runs", run, "adapter")
    module = shlex.split(
        closing_message(CONFIG, Finished(adapter, Result(step=1, last_step=1), None, 8, False, True)).splitlines()[-1]
    )[-1]
    assert "," in module and json.loads(module) == {"name": adapter.parent.name, "path": str(adapter)}


@pytest.mark.parametrize("version", [1, FORMAT_VERSION])
def test_a_base_that_already_has_the_adapter_is_refused(tmp_path, version):
    """Nearly all of this base is a tensor that no merge changes."""
    base = shutil.copytree(FORMAT_1 / "model", tmp_path / "base")
    bulk = {name: torch.zeros(1 << 20) for name in ("a.bulk", "z.bulk")} | {"a.more": torch.zeros(1 << 17)}
    save_file(load_file(base / "model.safetensors") | bulk, base / "model.safetensors", {"format": "pt"})
    saved, copy = find_checkpoint(FORMAT_1 / "stopped"), tmp_path / "step-000002"
    if version == 1:
        shutil.copytree(saved.path, copy)
    else:
        write_checkpoint(copy, saved.manifest, saved.state())
    manifest = json.loads((copy / "checkpoint.json").read_text())
    manifest["config"]["model"]["path"] = str(base)
    manifest["fingerprints"]["model.path"] = (format_1_model_fingerprint if version == 1 else model_fingerprint)(base)
    (copy / "checkpoint.json").write_text(json.dumps(manifest))
    export(tmp_path, "--output", tmp_path / "merged", "--merge")
    unmarked = shutil.copytree(tmp_path / "merged", tmp_path / "as 0.1 merged it")
    save_file(load_file(tmp_path / "merged/model.safetensors"), unmarked / "model.safetensors", {"format": "pt"})
    assert format_1_model_fingerprint(unmarked) == format_1_model_fingerprint(base)
    again = [tmp_path, "--output", tmp_path / "twice", "--merge", "--model"]
    assert "before any merge" in export(*again, unmarked, status=2)
    moved = base.rename(tmp_path / "moved")
    assert "before any merge" in export(*again, tmp_path / "merged", status=2)
    export(*again, moved)
