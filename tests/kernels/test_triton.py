"""Our Triton kernels' arithmetic, in Triton's interpreter, which is right in fp32 and must be chosen before import."""

import json
import math
import mmap
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from lorafit.kernels import mxfp4
from lorafit.kernels.check import Check, LinearSize, Sizes
from lorafit.kernels.pointwise import gated

FAR = 2**31  # the first offset that 32 bits cannot hold
NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


@pytest.fixture(scope="module")
def errors():
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-m", __name__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("kind", "count"), [("formulas", 15), ("past 2^31", 5)])
def test_each_kernel_is_right(errors, kind, count):
    assert len(errors[kind]) == count and all(error < 1e-5 for error in errors[kind]), errors[kind]


def formula_errors():
    """No side is a whole number of tiles."""
    check = Check(Sizes(136, 8), torch.device("cpu"), torch.float32, None)
    experts, mlp = LinearSize(168, 136, 8), (LinearSize(16, 136, 8, spare=64), LinearSize(136, 8, 8))
    yield from check._grouped(experts, "triton")
    yield from check._grouped_lora(experts, "triton")
    yield from check._mxfp4("triton")
    yield from check._mlp(*mlp, "triton")


def huge(*shape, dtype=torch.float32):
    """Zeros that take memory only where they are written. The last 64 rows are random."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    tensor = torch.frombuffer(memory, dtype=dtype).view(shape)
    tensor[-64:] = (
        torch.randn(64, *shape[1:]) if dtype.is_floating_point else torch.randint(120, 130, tensor[-64:].shape)
    )
    return tensor


@contextmanager
def only_program(*place):
    """Of a launch's grid. The interpreter's integers wrap as a GPU's do."""
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    def with_one_program(executor, *args, run=GridExecutor.__call__, **kwargs):
        executor.grid = (1,)
        run(executor, *args, **kwargs)

    with (
        patch.object(GridExecutor, "__call__", with_one_program),
        patch.object(interpreter_builder, "set_grid_idx", lambda *_: setattr(interpreter_builder, "grid_idx", place)),
    ):
        yield


def far_errors():
    """Each kernel on the last rows of tensors whose offsets there need more than 32 bits."""
    from lorafit.kernels import grouped_triton, mlp_triton, mxfp4_triton

    def error(found, wanted):
        return float((found - wanted).norm() / wanted.norm())

    rows = FAR // 64 + 64
    x, out, weights = huge(rows, 64), huge(rows, 64), torch.randn(2, 64, 64)
    ends = torch.tensor([rows - 64, rows], dtype=torch.int32)
    with only_program(rows // 64 - 1, 0, 0):
        grouped_triton.product(x, weights, ends, out)
    yield error(out[-64:], x[-64:] @ weights[1].T)
    with only_program(0, 0, 1):
        grouped_triton.weight_gradient(out, x, ends, weights)
    yield error(weights[1], out[-64:].T @ x[-64:])

    blocks, scales = huge(FAR // 16 + 128, 16, dtype=torch.uint8), huge(FAR // 16 + 128, dtype=torch.uint8)
    out = huge(len(scales), 32)
    with only_program(len(scales) // mxfp4_triton.BLOCKS - 1, 0, 0):
        mxfp4_triton.expand(blocks, scales, out)
    yield error(out[-64:], mxfp4.expand(blocks[-64:], scales[-64:], torch.float32, "plain"))

    width, splits = 2**11, 4097  # so that a split has 256 rows, and the last one starts at the first far offset
    inputs = [huge(256 * splits, columns) for columns in (width, 2 * width, 16, 16)]
    grad_gate_up, B_parts, A_parts = (
        huge(256 * splits, 2 * width),
        huge(splits, 2 * width, 16),
        huge(splits, 16, width),
    )
    with only_program(0, splits - 1, 0):
        mlp_triton.swiglu_backward(*inputs, grad_gate_up=grad_gate_up, B_parts=B_parts, A_parts=A_parts)
    grad, gate_up, low, _ = (x[-64:].clone() for x in inputs)
    (wanted,) = torch.autograd.grad(gated(gate_up.requires_grad_()), gate_up, grad)
    columns = slice(mlp_triton.COLUMNS)
    yield error(grad_gate_up[-64:, columns], wanted[:, columns])
    yield error(B_parts[-1, columns], wanted[:, columns].T @ low)


if __name__ == "__main__":
    print(json.dumps({"formulas": list(formula_errors()), "past 2^31": list(far_errors())}))
