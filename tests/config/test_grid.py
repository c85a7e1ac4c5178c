import re

import pytest

from lorafit.config.grid import Axis, make_grid
from lorafit.config.yaml_text import parse_yaml


def grid(*words):
    return make_grid([Axis.parse(word) for word in words], [], {})


@pytest.mark.parametrize(
    ("word", "values", "names"),
    [
        ("optimizer.lr=1e-4, 0.00025,0.1,null", [1e-4, 2.5e-4, 0.1, None], "lr-1e-4 lr-2.5e-4 lr-0.1 lr-null"),
        ("optimizer.lr=[1e-4,1E+30]", [1e-4, 1e30], "lr-1e-4 lr-1e30"),
        ("lora.alpha=16.0,100", [16, 100], "alpha-16 alpha-100"),
        ("lora.dora=True,no", [True, False], "dora-true dora-false"),
        (
            "lora.exclude_modules=[],[a,b],'c,d'",
            [[], ["a", "b"], "c,d"],
            "exclude_modules-none exclude_modules-a-b exclude_modules-c-d",
        ),
        ("optimizer.betas=[[0.9,0.95],[0.9,0.99]]", [[0.9, 0.95], [0.9, 0.99]], "betas-0.9-0.95 betas-0.9-0.99"),
        ("lora={rank: 8, alpha: 16}", [{"rank": 8, "alpha": 16}], "lora-rank-8-alpha-16"),
        ("grpo.reward=gsm8k,my/reward.py:score", ["gsm8k", "my/reward.py:score"], "reward-gsm8k reward-score"),
    ],
)
def test_values_are_read_as_settings_are_and_name_their_points(word, values, names):
    points = grid(word)
    assert [point.name for point in points] == names.split()
    assert [parse_yaml(point.overrides[0].partition("=")[2], "") for point in points] == values


def test_names_are_distinct_short_and_plain_whatever_the_values():
    values = ["a/rows.jsonl", "b/rows.jsonl", "ROWS.jsonl", "..", "é", "=,", "\n", "x" * 300, "x" * 301]
    axes = [Axis("data.train", values), *(Axis(f"data.columns.{'k' * n}", ["y" * 50]) for n in (30, 31, 32))]
    for points in (make_grid(axes[:1], [], {}), make_grid(axes, [], {})):
        assert len({point.name.lower() for point in points}) == len(values)
        assert all(re.fullmatch(r"\w[\w.-]{1,250}", point.name, re.ASCII) for point in points)


def test_the_order_of_the_flags_decides_that_of_the_points_but_not_their_names():
    rates, ranks = "optimizer.lr=1e-4,3e-4", "lora.rank=8,16"
    names = ["rank-8_lr-1e-4", "rank-16_lr-1e-4", "rank-8_lr-3e-4", "rank-16_lr-3e-4"]
    assert [point.name for point in grid(rates, ranks)] == names
    assert [point.name for point in grid(ranks, rates)] == [names[n] for n in (0, 2, 1, 3)]
