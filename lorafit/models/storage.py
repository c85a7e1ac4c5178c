"""What config.json says of how a checkpoint stores its weights. Imports no torch."""

from typing import Any

# The families that publish a layer's routed experts as two tensors, `experts.gate_up_proj` and `experts.down_proj`.
STACKED_FAMILIES = {"qwen3_5_moe", "qwen3_5_moe_text", "gemma4", "gemma4_text", "gpt_oss"}
INTERLEAVED_FAMILIES = {"gpt_oss"}


def quantization_problem(config: dict[str, Any]) -> str | None:
    quantization = config.get("quantization_config") or {}
    method = quantization.get("quant_method")
    is_block_fp8 = method == "fp8" and quantization.get("weight_block_size")
    if not quantization or is_block_fp8 or (method == "mxfp4" and config.get("model_type") == "gpt_oss"):
        return None
    return (
        f"model.path: this checkpoint is quantised ({method}), and only block-FP8 ones and gpt-oss's MXFP4 can be "
        "read. Name the unquantised model; model.quantize=nf4 quantises it as it loads."
    )
