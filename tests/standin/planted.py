"""Faults to add to each step, to show that the stand-in finds them. `x` is fp32 on the device, [tokens, 2, 512]."""

import os
import signal

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch._inductor.codegen.triton import TritonOverrides


def mixed_devices(x, layers):
    x + torch.ones(512)


def killed(x, layers):
    os.kill(os.getpid(), signal.SIGKILL)


def wide_heads(x, layers):
    x, bounds = x.bfloat16(), x.new_empty(2, dtype=torch.int32)
    torch.ops.aten._flash_attention_forward(x, x, x, bounds, bounds, len(x), len(x), 0.0, True, False)


def far_offsets(x, layers):
    x, bounds = x.new_empty(2**19 + 1, 32, 128, dtype=torch.bfloat16), x.new_empty(2, dtype=torch.int32)
    torch.ops.aten._flash_attention_forward(x, x, x, bounds, bounds, len(x), len(x), 0.0, True, False)


def fp8_product(x, layers):
    values, one = x[:, 0].to(torch.float8_e4m3fn), x.new_ones(())
    torch._scaled_mm(values, values[:16].T, one, one, out_dtype=torch.bfloat16)


@torch.library.custom_op("lorafit::planted", mutates_args=())
def _transposed(x: torch.Tensor) -> torch.Tensor:
    return x.mT.contiguous().mT


_transposed.register_fake(torch.empty_like)


def broken_promise(x, layers):
    _transposed(x)


def seven_waits(x, layers):
    x.sum().item(), x[0, 0].tolist(), x.cpu(), x.nonzero(), torch.cuda.synchronize()
    torch.tensor([1, 2], device=x.device), x[torch.tensor([0, 1])]


def cpu_collective(x, layers):
    dist.all_reduce(torch.ones(1))


@torch.compile(backend="eager", dynamic=False)
def _for_one_size(x):
    return x + 1


def static_graph(x, layers):
    _for_one_size(x)


@triton.jit
def _clear(pointer, BLOCK: tl.constexpr):
    tl.store(pointer + tl.arange(0, BLOCK), 0.0)


def odd_block(x, layers):
    _clear[(1,)](x, 48)  # Triton's ranges are powers of two


def bad_generated_code(x, layers):
    TritonOverrides.sigmoid = staticmethod(lambda value: f"tl.no_such_function({value})")
    torch.compile(torch.sigmoid, dynamic=True)(x)


def two_launches_a_layer(x, layers):
    for _ in range(layers):
        x.relu_()
        _clear[(1,)](x, 64)
