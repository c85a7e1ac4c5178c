import gc
import os
import sys
import tempfile
from functools import cache
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("tests.reference")

# Set before huggingface_hub is imported, so that no test leaves tokens in the user's cache.
_ASSETS = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = _ASSETS.name

from tests import preloaded  # noqa: E402  # it notes the variables as they are now

preloaded.install(vllm=os.environ.get("LORAFIT_TEST_VLLM"))

LONGEST = ("tests/launch/", "tests/shipping/", "tests/standin/")  # first, so that parallel workers end together


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search all that the test files have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def cold_if_marked(request, monkeypatch):
    monkeypatch.setattr(preloaded, "is_cold", bool(request.node.get_closest_marker("cold")))


@pytest.fixture(scope="session")
def world():
    from lorafit.world import World

    return World.join()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    from tests.models import save_tiny_model

    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def vllm():
    """The program of a real vLLM."""
    from lorafit.config.engine import RolloutConfig
    from lorafit.plan.rollout import vllm_executable

    found = os.environ.get("LORAFIT_TEST_VLLM") or vllm_executable(RolloutConfig())
    if not found:
        pytest.skip("needs vLLM: set LORAFIT_TEST_VLLM=$(scripts/build_cpu_vllm.sh)/bin/vllm")
    return found


@pytest.fixture
def two_ranks(monkeypatch):
    """Real ranks on the CPU, which the session shares. `tests.engines` opens engines on them."""
    from tests.ranks import shared_ranks

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the plan
    return shared_ranks(2)


@pytest.fixture(scope="module", autouse=True)
def idle_between_files():
    yield
    if ranks := sys.modules.get("tests.ranks"):
        ranks.idle_shared_ranks()


@pytest.fixture
def here(world, monkeypatch):
    """Commands run on this process's rank. They are told to stop after `stop_after` steps."""
    from lorafit.runs.events import Stepped
    from tests.engines import Lender

    state = SimpleNamespace(stop_after=None, steps=0, plans=[])

    class Here(Lender):
        def __init__(self, log_file, nodes, show, request):
            super().__init__(world)
            self.show, state.steps = show, 0

        def start(self, plan):
            super().start(plan)
            state.plans.append(plan)

        def announce(self, event):
            state.steps += isinstance(event, Stepped)
            self.show(event)

        def told_to_stop(self):
            return state.steps == state.stop_after

    monkeypatch.setattr("lorafit.api.sweep.Launcher", Here)
    return state
