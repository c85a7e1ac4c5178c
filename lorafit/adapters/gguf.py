"""An adapter as llama.cpp reads it: under the names, and in the order of rows, that its converter gives the base."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorafit.adapters.peft import stacked_factors
from lorafit.adapters.peft_config import (
    decoder_name,
    expert_blocks,
    exported_projections,
    has_two_as,
    why_not_plain_lora,
)
from lorafit.adapters.peft_tables import as_one_lora
from lorafit.adapters.spec import AdapterSpec, Site
from lorafit.errors import InputError

type Factors = tuple[str, Tensor, Tensor, float]  # a module's name, its A and B, and their scale

# llama.cpp's name for each model_type that the tests hold to it.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gpt_oss": "gpt-oss",
}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
MERGE_INSTEAD = "Export with --merge in place of --format, and give the result to llama.cpp's convert_hf_to_gguf.py."


def gguf_architecture(spec: AdapterSpec, config_json: Mapping[str, Any]) -> str:
    """Return llama.cpp's name for the base's architecture, or refuse an adapter that it cannot load."""
    family = str(config_json.get("model_type"))
    if (architecture := ARCHITECTURES.get(family.removesuffix("_text"))) is None:
        raise InputError(f"--format gguf: takes {', '.join(ARCHITECTURES)}, but the base is {family}. {MERGE_INSTEAD}")
    if spec.dora:
        raise InputError(f"--format gguf: llama.cpp does not load DoRA. {MERGE_INSTEAD}")
    if reason := why_not_plain_lora(spec):
        raise InputError(f"--format gguf: llama.cpp does not load {reason}. {MERGE_INSTEAD}")
    if not getattr(find_spec("gguf"), "origin", None):  # without an origin it is only a folder of that name
        raise InputError("--format gguf: the gguf package is not installed; run `pip install gguf`")
    return architecture


def write_gguf(
    file: Path, spec: AdapterSpec, tensors: Iterable[tuple[str, Tensor]], config_json: Mapping[str, Any]
) -> None:
    """Write the adapter in fp32."""
    architecture = gguf_architecture(spec, config_json)
    import gguf
    from transformers import AutoConfig

    config = AutoConfig.for_model(**config_json).get_text_config()
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, spec.alpha)
    ours = dict(tensors)
    dense = (_dense(site, ours, architecture, config) for site in spec.sites.values() if not site.projection.is_expert)
    for module, a, b, scale in (*dense, *_experts(spec, ours, joined=architecture == "gemma4")):
        if (name := names.get_name(f"model.{decoder_name(module)}")) is None:
            raise InputError(f"--format gguf: llama.cpp has no tensor for {module}. {MERGE_INSTEAD}")
        # llama.cpp always scales by alpha over the tensor's own rank, so B takes the rest, as with rsLoRA.
        b = b * (scale * b.shape[-1] / spec.alpha)
        writer.add_tensor(f"{name}.weight.lora_a", a.contiguous().numpy())
        writer.add_tensor(f"{name}.weight.lora_b", b.contiguous().numpy())
    for site in (site for site in spec.tables if site.is_changed):
        a, b = as_one_lora(site, ours)
        a = a * (site.scale * len(a) / spec.alpha)
        name, first, second = (HEAD, a, b) if site.table.is_head else (EMBEDDING, b, a.T)  # it looks a token up first
        writer.add_tensor(f"{name}.lora_a", first.contiguous().numpy())
        writer.add_tensor(f"{name}.lora_b", second.contiguous().numpy())
    _finish(writer)


def write_base_gguf(source: Path, file: Path, spec: AdapterSpec, new_tokens: Mapping[int, Any]) -> None:
    """Copy a base's GGUF with what an adapter on its tables needs: a head of its own, and the new tokens' text.

    `new_tokens` has the tokenizer's AddedToken for each id.
    """
    import gguf

    try:
        reader = gguf.GGUFReader(source)
    except (OSError, ValueError) as error:
        raise InputError(f"--base-gguf: {source} cannot be read as a GGUF: {error}") from error
    tensors, fields = {each.name: each for each in reader.tensors}, dict(reader.fields)
    sizes = [[table.hidden, table.rows] for table in spec.table_shapes[:1]]
    if EMBEDDING not in tensors or sizes not in ([], [tensors[EMBEDDING].shape.tolist()]):
        raise InputError(f"--base-gguf: {source} is not of the adapter's base, whose embedding has another size.")
    if "split.count" in fields and fields["split.count"].contents() > 1:
        raise InputError(f"--base-gguf: {source} is one of several parts. Join them with `llama-gguf-split --merge`.")
    writer = gguf.GGUFWriter(file, fields.pop(gguf.Keys.General.ARCHITECTURE).contents())
    values = {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}
    writer.data_alignment = values.get(gguf.Keys.General.ALIGNMENT, writer.data_alignment)
    for number, token in new_tokens.items():
        values[gguf.Keys.Tokenizer.LIST][number] = token.content
        kind = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        values[gguf.Keys.Tokenizer.TOKEN_TYPE][number] = int(kind)
    for name, value in values.items():
        outer, *inner = fields[name].types
        writer.add_key_value(name, value, outer, inner[-1] if inner else None)
    for name, tensor in ({HEAD: tensors[EMBEDDING]} | tensors if spec.tables else tensors).items():
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    _finish(writer)


def _finish(writer: Any) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _dense(site: Site, tensors: Mapping[str, Tensor], architecture: str, config: Any) -> Factors:
    a, b, module = tensors[site.a_name], tensors[site.b_name], site.projection.module
    match module.split(".")[-2:]:
        case ["self_attn", "q_proj" | "k_proj" as leaf] if architecture == "llama":
            # RoPE turns neighbouring rows of a head together, where transformers pairs its two halves.
            heads = config.num_attention_heads if leaf == "q_proj" else config.num_key_value_heads
            b = b.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        case ["linear_attn", "in_proj_qkv"]:
            values = config.linear_num_value_heads * config.linear_value_head_dim
            b = torch.cat([b[:-values], _by_turns(b[-values:], config)])
        case ["linear_attn", "out_proj"]:
            a = _by_turns(a.t(), config).t()
        case ["linear_attn", _]:
            b = _by_turns(b, config)
    return module, a, b, site.scale


def _by_turns(rows: Tensor, config: Any) -> Tensor:
    """Order a delta net's value heads as llama.cpp does: each key head's first, then each one's second."""
    keys = config.linear_num_key_heads
    return rows.unflatten(0, (keys, config.linear_num_value_heads // keys, -1)).transpose(0, 1).flatten(0, 2)


def _experts(spec: AdapterSpec, tensors: Mapping[str, Tensor], joined: bool) -> Iterator[Factors]:
    """A layer's experts are stacked. With `joined`, gate and up are one tensor of the base."""
    for block, experts in expert_blocks(exported_projections(spec)).items():
        scale = next(spec.sites[each.module].scale for each in experts[0] if each.module in spec.sites)
        if joined:
            pairs = [expert[:2] for expert in experts]
            yield f"{block}.gate_up_proj", *stacked_factors(spec, tensors, pairs, has_two_as(spec)), scale
        for place, leaf in enumerate(("gate_proj", "up_proj", "down_proj")):
            if experts[0][place].module in spec.sites and (leaf == "down_proj" or not joined):
                sites = [spec.sites[expert[place].module] for expert in experts]
                a = torch.stack([tensors[site.a_name] for site in sites])
                yield f"{block}.{leaf}", a, torch.stack([tensors[site.b_name] for site in sites]), scale
