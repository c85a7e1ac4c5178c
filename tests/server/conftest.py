"""These tests run in the cookbook's environment: `$(scripts/cookbook_env.sh) -m pytest tests/server`."""

import shutil
from importlib.util import find_spec

import pytest

from tests.server.launch import Server
from tests.tokenizer import save_tiny_tokenizer

collect_ignore_glob = [] if find_spec("tinker_cookbook") else ["test_*.py"]

# Memory holds two adapters of rank 8, and a turn is short, so that most tests also go to disk and take several turns.
SMALL = ["rollout.engine=transformers", "server.max_rank=8", "server.max_adapters=2", "server.turn_tokens=64"]


@pytest.fixture(scope="session")
def model(tiny, tmp_path_factory):
    return save_tiny_tokenizer(shutil.copytree(tiny("llama2"), tmp_path_factory.mktemp("server") / "model"))


@pytest.fixture(scope="session")
def shared_server(model):
    limits = ["server.max_body_mib=1", "server.max_queued_mib=1"]
    with Server(model, model.parent / "store", *SMALL, *limits, "--nproc=1") as server:
        yield server
        assert "Traceback" not in server.output, server.output


@pytest.fixture
def server(shared_server):
    with shared_server.as_default():
        yield shared_server


@pytest.fixture
def service(server):
    import tinker

    with tinker.ServiceClient() as service:
        yield service
