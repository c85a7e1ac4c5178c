"""Two of the cookbook's recipes. `python -m scripts.check_cookbook` runs them all, on a real model."""

import pytest

from tests.server.recipes import RECIPES, Cookbook


@pytest.mark.parametrize("name", ["chat_sft", "math_rl"])
def test_a_recipe_runs_unmodified(server, tmp_path, name):
    assert RECIPES[name](Cookbook(server.model, tmp_path))
