"""Nodes meet over the network that joins them, though each one's own name is a loopback address."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import Launched
from tests.plan.shapes import SHAPES

NAMESPACES = ["unshare", "--user", "--map-root-user", "--net", "--mount", "--uts"]
TWO_HOSTS = Path(__file__).with_name("two_hosts.sh")
NODE = """
import sys
from pathlib import Path
from lorafit.config.load import load_config
from lorafit.engine.launch.commands import Assignment
from lorafit.engine.launch.launcher import Cluster
from lorafit.engine.launch.nodes import Nodes
from lorafit.api.planning import plan_recipe

model, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
config = load_config(flags={"model.path": model, "data.train": "none", "output_dir": str(folder)})
assignment = Assignment(plan_recipe(config, 2, nodes=2), entry="tests.launch.jobs:NetworkRank")
with Cluster(assignment, Nodes(2, rank, "node0", 29500), folder / f"node-{rank}.log") as cluster:
    print(cluster.ended.result() if rank else cluster.submit("hosts").result())
"""


def test_two_hosts_whose_own_names_are_loopback_exchange_commands(tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip, of util-linux and iproute2")
    (tmp_path / "trial").mkdir()
    trial = subprocess.run([*NAMESPACES, TWO_HOSTS, tmp_path / "trial", "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"this machine does not let a test make network namespaces: {trial.stderr.strip()}")
    variables = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[2])}
    node = [sys.executable, "-c", NODE, SHAPES / "SmolLM2-135M", tmp_path]
    with Launched(tmp_path, *node, command=[*NAMESPACES, TWO_HOSTS], env=variables) as hosts:
        assert "['node0', 'node1']" in hosts.finish()
