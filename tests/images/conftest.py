from functools import cache

import pytest

from tests.vision import save_tiny_vlm


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """The folder of a tiny random model of a family that takes images."""
    return cache(lambda family: save_tiny_vlm(tmp_path_factory.mktemp(family), family))
