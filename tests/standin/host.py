"""Runs cases away from the caller's process, since the stand-in changes torch for good.

A host process imports everything once and forks for each case, so a case starts at once and leaves nothing behind.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

from tests.standin.case import Outcome

# Autograd asks the driver for the accelerator's streams, from C++. These take the place of at::accelerator's
# getAccelerator and isAccelerator, and say that there is none unless the caller insists.
NO_ACCELERATOR = """
short _ZN2at11accelerator14getAcceleratorEb(_Bool insists) { return insists ? 0x0101 : 0; }  /* optional<DeviceType> */
_Bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(char type) { return 0; }
"""


def hosts(count=1):
    """A pool to which to submit `run`."""
    return ProcessPoolExecutor(count, get_context("spawn"), _prepare)


def run(case):
    from tests.standin.run import run_case, warm_up

    warm_up()
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        try:
            return child.submit(run_case, case).result()
        except BrokenProcessPool:
            return Outcome(case, errors=["crash: the process died"])


def _prepare():
    assert "torch" not in sys.modules, "the replaced symbols must be loaded before torch's own"
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TORCH_CPP_LOG_LEVEL="ERROR")
    os.environ.update(DISABLE_PTXAS_OPT="1", TRITON_DISABLE_LINE_INFO="1")  # quicker, and cached apart
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or a real GPU would later find block sizes that were never timed
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library.name]
        subprocess.run(command, input=NO_ACCELERATOR, text=True, check=True)
        ctypes.CDLL(library.name, ctypes.RTLD_GLOBAL)
