"""Tiny random models in the class, names and storage in which their families are published."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models import SIZES

SMALL = SIZES | {"num_hidden_layers": 2, "head_dim": 16}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN = SMALL | DELTA | {"rope_parameters": QWEN_ROPE}
WINDOWED = SMALL | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_VISION = GEMMA_VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
GEMMA4 = WINDOWED | {"pad_token_id": 0, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
GEMMA4_MOE = GEMMA4 | {
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
# As the E2B and E4B models: an embedding for each layer, and last layers that reuse the keys and values of others.
GEMMA4_EDGE = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
PUBLISHED = {
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {"text_config": QWEN, "vision_config": QWEN_VISION}),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN | QWEN_EXPERTS, "vision_config": QWEN_VISION},
    ),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", QWEN | QWEN_EXPERTS),
    "qwen3_next": ("Qwen3NextForCausalLM", SMALL | DELTA | QWEN_EXPERTS),
    "gpt_oss": ("GptOssForCausalLM", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": WINDOWED, "vision_config": GEMMA_VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("Gemma4ForConditionalGeneration", {"text_config": GEMMA4_MOE, "vision_config": GEMMA4_VISION}),
    "gemma4_edge": ("Gemma4ForConditionalGeneration", {"text_config": GEMMA4_EDGE, "vision_config": GEMMA4_VISION}),
}


def save_published(folder, family, one_by_one=False, **changes):
    """Experts are stored stacked, but for Qwen3-Next's. `changes` are to the text decoder's config."""
    name, settings = PUBLISHED[family]
    text = settings.get("text_config", settings) | changes
    kind = getattr(transformers, name)
    config = kind.config_class(**(settings | {"text_config": text} if "text_config" in settings else text))
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            # Gemma 4 does not scale its scores, so a head of 512 needs small norms to attend to more than one token.
            is_factor = ("norm" in key or "scal" in key) and not key.endswith(("q_norm.weight", "k_norm.weight"))
            tensor.normal_(1.0 if is_factor else 0.0, 0.1 if is_factor or "norm" not in key else 0.4)
    model.save_pretrained(folder, save_original_format=family in ("qwen3_next", "gemma3"))
    if one_by_one:
        _rewrite(folder, _one_by_one)
    return folder


def published_model(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def save_mxfp4(folder):
    """gpt-oss with random 4-bit experts in `folder/mxfp4`, and as transformers expands them in `folder/expanded`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, expanded = (save_published(folder / name, "gpt_oss") for name in ("mxfp4", "expanded"))
    codes = {}
    for name, tensor in load_file(packed / "model.safetensors").items():
        if tensor.ndim == 3:
            experts, fan_in, fan_out = tensor.shape
            blocks = torch.randint(256, (experts, fan_out, fan_in // 32, 16), dtype=torch.uint8)
            codes[name] = blocks, torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)

    def pack(name, tensor):
        return (
            dict(zip((f"{name}_blocks", f"{name}_scales"), codes[name], strict=True))
            if name in codes
            else {name: tensor}
        )

    def expand(name, tensor):
        return {name: convert_moe_packed_tensors(*codes[name]).float() if name in codes else tensor}

    _rewrite(packed, pack)
    _rewrite(expanded, expand)
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return packed, expanded


def _one_by_one(name, tensor):
    block, _, leaf = name.rpartition(".")
    if not block.endswith(".experts"):
        return {name: tensor}
    leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    return {
        f"{block}.{expert}.{each}.weight": part
        for expert, weight in enumerate(tensor)
        for each, part in zip(leaves, weight.chunk(len(leaves)), strict=True)
    }


def _rewrite(folder, change):
    file = folder / "model.safetensors"
    tensors = {new: part.clone() for item in load_file(file).items() for new, part in change(*item).items()}
    save_file(tensors, file, {"format": "pt"})
