"""One launch for each number of ranks serves the whole session, since starting ranks costs more than a check does."""

import atexit
import gc
import importlib
import json
import os
import tempfile
import traceback
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed import device_mesh

from lorafit.api.planning import plan_recipe
from lorafit.config.schema import Config
from lorafit.engine.launch.commands import Assignment
from lorafit.engine.launch.launcher import Cluster
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.rank import Rank
from lorafit.errors import InputError, RunError

ROOT = Path(__file__).parent.parent
_CLUSTERS = {}


class CheckingRank(Rank):
    """An Engine's rank, which also runs the tests' own functions.

    Each of Megatron's 20 process groups has a thread that polls until the group is collected as garbage. Left to pile
    up over a session's layouts, they take more of the CPU than the tests do.
    """

    def __init__(self, world):
        super().__init__(world)
        device_mesh.init_device_mesh = cache(device_mesh.init_device_mesh)  # torch keeps every mesh's groups
        importlib.import_module("lorafit.backends.megatron.trainer")
        gc.freeze()  # so that collecting is quick

    def load_base(self):
        super().load_base()
        gc.collect()

    def idle(self):
        from lorafit.backends.megatron.config import parallel_state, process_groups

        self.close()
        vars(self).pop("trainer", None)
        process_groups.cache_clear()
        parallel_state.destroy_model_parallel()
        gc.collect()

    def ignore(self, payload):
        pass

    def check(self, module, function, keywords):
        gc.collect()
        try:
            value = getattr(importlib.import_module(module), function)(self.world, **json.loads(keywords))
            outcome = {"value": json.loads(json.dumps(value))}
        except AssertionError:
            outcome = {"error": traceback.format_exc()}
        return self.world.gather(outcome)


def start_ranks(count):
    """On the CPU, over gloo."""
    config = Config(model={"path": str(ROOT / "tests/runs/format-1-grpo/model")}, data={"train": "none"})
    assignment = Assignment(plan_recipe(config, count, check_memory=False), entry=f"{__name__}:CheckingRank")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", PYTHONPATH=path):
        return Cluster(assignment, Nodes(), Path(tempfile.mkdtemp(prefix="lorafit-test-ranks-"), "log"))


def shared_ranks(count):
    """Started again if a test has ended them."""
    if count not in _CLUSTERS or _CLUSTERS[count].ended.done():
        _CLUSTERS[count] = start_ranks(count)
        atexit.register(_CLUSTERS[count].close, KeyboardInterrupt())
    return _CLUSTERS[count]


def idle_shared_ranks():
    for cluster in _CLUSTERS.values():
        if not cluster.ended.done():
            cluster.submit("idle").result()


class Outcomes(dict):
    def __getitem__(self, name):
        """What the check returned on each rank. Fails the test if it raised."""
        outcomes = super().__getitem__(name)
        for outcome in outcomes:
            if "error" in outcome:
                pytest.fail(outcome["error"], pytrace=False)
        return [outcome["value"] for outcome in outcomes]


def run_on_ranks(ranks, folder, checks):
    """`checks` maps a name to (a module-level function, its keywords as JSON). Each is called with the World first."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = Outcomes()
    for name, (function, keywords) in checks.items():
        arguments = function.__module__, function.__name__, json.dumps(keywords, default=str)
        try:
            outcomes[name] = shared_ranks(ranks).submit("check", *arguments).result()
        except (InputError, RunError) as error:
            shared = _CLUSTERS[ranks]
            shared.close(error)
            outcomes[name] = [{"error": f"{error}\n{shared.log_file.read_text()[-4000:]}"}]
    return outcomes
