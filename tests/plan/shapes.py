"""Plans for real models, from their config.json alone."""

import json
from pathlib import Path

import pytest

from lorafit.api.planning import plan_recipe
from lorafit.config.load import load_config
from lorafit.errors import InputError
from tests.commands import invoke

SHAPES = Path(__file__).parent.parent / "shapes"


def plan_for(model, words="", ranks=1, gpu_memory=None, **options):
    """`model` is a real shape's name or a folder; `words` are KEY=VALUE overrides, or --nproc and --nnodes."""
    overrides = words.split()
    counts = {"--nproc": ranks, "--nnodes": 1}
    while flag := next((word for word in overrides if word in counts), None):
        at = overrides.index(flag)
        counts[flag], overrides = int(overrides[at + 1]), overrides[:at] + overrides[at + 2 :]
    nproc, nodes = counts.values()
    config = load_config(None, overrides, {"model.path": str(SHAPES / model), "data.train": __file__})
    return plan_recipe(config, nproc and nproc * nodes, gpu_memory, nodes=nodes, **options)


def variant(folder, model, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((SHAPES / model / "config.json").read_text()) | fields))
    return folder


def problems_of(*args, **options):
    with pytest.raises(InputError) as raised:
        plan_for(*args, **options)
    return raised.value.problems


def validate(model, *words):
    return invoke("validate-config", "--model", SHAPES / model, "--data", __file__, *words)
