"""Libraries keep their chatter to themselves, and nothing else."""

import logging
from importlib.util import find_spec
from pathlib import Path

import pytest

from lorafit.noise import NOISE, hide_library_noise


@pytest.mark.parametrize("name", NOISE)
def test_only_the_named_message_is_hidden(name):
    def shows(text):
        return bool(logging.getLogger(name).filter(logging.makeLogRecord({"name": name, "msg": text})))

    hide_library_noise()
    assert not shows(f"Warning: {NOISE[name]}.")
    assert shows("The disk is full.")


@pytest.mark.parametrize("name", [name for name in NOISE if "huggingface_hub" not in name])  # the server words that
def test_each_library_still_words_its_message_so(name):
    package, *path = name.split(".")
    if not (found := find_spec(package)):
        pytest.skip(f"{package} is not installed")
    assert NOISE[name] in Path(found.origin).parent.joinpath(*path).with_suffix(".py").read_text()
