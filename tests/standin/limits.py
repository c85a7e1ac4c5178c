"""What torch's CUDA kernels refuse and their meta functions let through. Add a function here for each new kernel.

Each takes the card's compute capability and the operator's arguments by name, and yields the rules that they break.
"""

import torch

HALF = (torch.bfloat16, torch.float16)


def _fused_attention(capability, query, key, value, widest):
    if capability < (8, 0):
        yield "it needs sm_80"
    if query.dtype not in HALF or not query.dtype == key.dtype == value.dtype:
        yield f"it takes one 16-bit type, not {query.dtype}, {key.dtype} and {value.dtype}"
    if query.shape[-1] > widest or query.shape[-1] % 8:
        yield f"heads must be a multiple of 8 up to {widest}, not {query.shape[-1]}"
    if any(x.stride(-1) != 1 for x in (query, key, value)):
        yield "each head must be contiguous"


def flash(capability, query, key, value, cum_seq_q, cum_seq_k, **_):
    yield from _fused_attention(capability, query, key, value, widest=256)
    if query.shape[-1] != value.shape[-1]:
        yield "values must be as wide as queries"
    if query.shape[-2] % key.shape[-2]:
        yield "the key heads must divide the query heads"
    for bounds in (x for x in (cum_seq_q, cum_seq_k) if x is not None):
        if bounds.dtype != torch.int32 or not bounds.is_cuda or not bounds.is_contiguous():
            yield "the sequences' bounds must be contiguous int32 on the device"


def cudnn(capability, query, key, value, **_):
    yield from _fused_attention(capability, query, key, value, widest=128)


def efficient(capability, query, key, value, **_):
    if query.dtype == torch.bfloat16 and capability < (8, 0):
        yield "bfloat16 needs sm_80"
    if query.shape[-2] != key.shape[-2]:
        yield "it needs as many key heads as query heads"
    if any(x.stride(-1) != 1 or x.shape[-1] * x.itemsize % 16 for x in (query, key, value)):
        yield "each head must be contiguous and a multiple of 16 bytes"


def fp8_product(capability, **_):
    if capability < (8, 9):
        yield "FP8 needs sm_89"


def grouped_product(capability, offs=None, **arguments):
    if offs is not None and (offs.dtype != torch.int32 or not offs.is_cuda):
        yield "the groups' ends must be int32 on the device"
    if offs is not None and len(offs) >= 1024 and is_fused_grouped_product(capability, arguments["self"]):
        yield "it takes fewer than 1,024 groups"


def is_fused_grouped_product(capability, x):
    """Otherwise torch reads the groups' ends on the host, and makes one product for each."""
    return capability[0] in (9, 10) and x.dtype == torch.bfloat16


def offsets(name, given):
    """Torch's own operators and Inductor's kernels change to 64 bits by themselves. Ours are tested by value."""
    if "attention" in name or "4bit" in name or name.startswith("fla."):
        for x in given:
            if sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) >= 2**31:
                yield f"its offsets may be of 32 bits, and a tensor of {list(x.shape)} needs more"


LIMITS = {
    "_flash_attention_forward": flash,
    "_flash_attention_backward": flash,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": cudnn,
    "_cudnn_attention_forward": cudnn,
    "_cudnn_attention_backward": cudnn,
    "_efficient_attention_forward": efficient,
    "_efficient_attention_backward": efficient,
    "_scaled_mm": fp8_product,
    "_scaled_mm_v2": fp8_product,
    "_grouped_mm": grouped_product,
}
