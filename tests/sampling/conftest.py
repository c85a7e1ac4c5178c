import pytest


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, tiny):
    from tests.grpo import make_project

    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))
