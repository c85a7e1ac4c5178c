"""Our Triton kernels' arithmetic, in Triton's interpreter, which is right in fp32 and must be chosen before import."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from lorafit.kernels.check import Check, Sizes


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_each_kernel_equals_its_formula():
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-m", __name__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = [float(word) for word in done.stdout.split()]
    assert len(errors) == 15 and all(error < 1e-5 for error in errors), errors


if __name__ == "__main__":
    # No side is a whole number of tiles.
    check = Check(Sizes(1, 1, 8, None, 136, 8, 8, 84, 8, False), torch.device("cpu"), torch.float32, None)
    print(*check._grouped("triton"), *check._grouped_lora("triton"), *check._mxfp4("triton"), *check._mlp("triton"))
