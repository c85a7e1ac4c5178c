"""Finding a model's files and reading its weights."""

import json
import shutil

import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.torch import load_file, save_file

from lorafit.errors import InputError
from lorafit.models.files import model_folder, read_config
from lorafit.models.weights import base_tensors
from tests.reference import make_trainer, random_batch
from tests.weights.fp8 import save_as_fp8


def test_fp8_slices_are_dequantised_across_block_edges_and_files(tiny, tmp_path):
    expected = save_as_fp8(tiny("qwen3"), tmp_path)
    tensors = dict(base_tensors(tmp_path))
    assert tensors.keys() == expected.keys()
    name = "model.layers.1.mlp.down_proj.weight"
    assert tensors[name].shape == (64, 96)
    for index in (slice(None), slice(20, 30), (slice(23, 49), slice(39, 96)), (slice(None), slice(0, 41))):
        assert torch.equal(tensors[name][index], expected[name][index])


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_an_fp8_checkpoint_trains_as_its_dequantised_weights(world, tiny, tmp_path, backend):
    plain = shutil.copytree(tiny("deepseek_v3"), tmp_path / "plain")
    save_file(save_as_fp8(plain, tmp_path / "fp8"), plain / "model.safetensors")
    found = [make_trainer(world, path, backend=backend).logprobs(random_batch()) for path in (plain, tmp_path / "fp8")]
    torch.testing.assert_close(*found)


def test_other_quantised_checkpoints_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "awq")
    config = read_config(str(folder)) | {"quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"quantised \(awq\).*model.quantize=nf4"):
        list(base_tensors(folder))


def test_a_second_copy_of_the_weights_is_ignored(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    save_file({"other": torch.zeros(1)}, folder / "consolidated.safetensors")
    assert dict(base_tensors(folder)).keys() == load_file(folder / "model.safetensors").keys()


def test_missing_and_damaged_weights_are_named(tiny, tmp_path):
    save_as_fp8(tiny("qwen3"), tmp_path)
    (tmp_path / "b.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=r"b\.safetensors is damaged"):
        list(base_tensors(tmp_path))
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks b\.safetensors"):
        model_folder(str(tmp_path))
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors are read"):
        model_folder(str(tmp_path))


@pytest.mark.parametrize("absent", ["convert.py", "chat_template.jinja"])
def test_offline_a_cached_model_needs_only_the_files_that_transformers_loads(tiny, tmp_path, monkeypatch, absent):
    repo, commit = tmp_path / "models--org--tiny", "a" * 40
    snapshot = shutil.copytree(tiny("qwen3"), repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    names = [*(file.name for file in snapshot.iterdir()), absent, "tokenizer.model"]
    write_tree_cache(str(repo), commit, dict.fromkeys(names, TreeCacheEntry(size=1, blob_id="b" * 40)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if absent == "convert.py":
        assert model_folder("org/tiny") == model_folder("org/tiny", commit) == snapshot
    else:
        with pytest.raises(InputError, match=absent):
            model_folder("org/tiny")


def test_a_path_that_is_not_a_model_is_explained(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    expected = {
        tmp_path: "lora.from_adapter",
        tmp_path / "x": "no folder",
        tmp_path / "adapter_config.json": "is a file",
    }
    for path, message in expected.items():
        with pytest.raises(InputError, match=message):
            read_config(str(path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"config\.json cannot be read as JSON"):
        read_config(str(tmp_path))
