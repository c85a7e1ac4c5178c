import os

import pytest

from lorafit.config.rollout import RolloutConfig
from lorafit.plan.rollout import vllm_executable


@pytest.fixture(scope="session")
def vllm():
    """The program of a real vLLM."""
    found = os.environ.get("LORAFIT_TEST_VLLM") or vllm_executable(RolloutConfig())
    if not found:
        pytest.skip("needs vLLM: set LORAFIT_TEST_VLLM=$(scripts/build_cpu_vllm.sh)/bin/vllm")
    return found


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, tiny):
    from tests.grpo import make_project

    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))
