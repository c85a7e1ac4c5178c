"""Ranks, vLLM and reward workers have their own tests of a killed parent. These are for what they leave out."""

import os
import signal
import sys

import psutil

from lorafit.processes import Child
from tests.commands import Launched, wait_until_gone

POOL = """
import itertools, os, time
from lorafit.data.encoding import _map_chunks

def work(chunk, caller=os.getpid()):
    if os.getpid() != caller:
        print("working", flush=True)
        time.sleep(600)

list(_map_chunks(work, itertools.repeat([])))
"""


def test_the_data_pool_ends_with_a_caller_that_is_killed():
    with Launched(command=[sys.executable, "-c", POOL]) as caller:
        caller.wait_until(lambda: "working" in caller.output)
        assert caller.descendants
        caller.process.kill()
        caller.finish(-signal.SIGKILL)


def test_a_program_ends_with_a_supervisor_that_is_killed(tmp_path):
    with (tmp_path / "log").open("wb") as log:
        child = Child.run(["sh", "-c", "echo started; exec sleep 600"], log, os.environ)
    while "started" not in (tmp_path / "log").read_text():
        assert child.exit_code(0.02) is None
    [program] = psutil.Process(child.supervisor.pid).children()
    child.supervisor.kill()
    assert child.end() == -signal.SIGKILL
    wait_until_gone([program])
