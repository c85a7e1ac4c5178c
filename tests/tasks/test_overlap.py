"""RL that does not wait, on a tiny model. Episodes wait for files, so that no test depends on timing."""

import json
from collections import Counter
from itertools import count

import pytest
import torch

from lorafit.sampling.transformers_model import LoadedAdapter
from lorafit.sampling.transformers_sampler import TransformersSampler
from tests.commands import read_metrics, train_here
from tests.engines import train_on
from tests.grpo import KL_LIMIT, make_project, read_rollouts
from tests.teachers import save_random_adapter

CODE = """\
import pathlib, time

HERE = pathlib.Path(__file__).parent

def wait_until(is_ready):
    while not is_ready():
        time.sleep(0.01)

def steps_taken():
    file = HERE / "run/metrics.jsonl"
    return len(file.read_text().splitlines()) if file.exists() else 0

class Game:
    def reset(self, prompt, waits_for):
        self.waits_for = waits_for
        (HERE / f"started-{prompt}").touch()

    def step(self, reply):
        if self.waits_for.isdecimal():
            wait_until(lambda: steps_taken() >= int(self.waits_for))
        else:
            wait_until((HERE / self.waits_for).exists)
        return "more", 0, False

def score(prompt, completion):
    (HERE / f"scored-{prompt}").touch()
    return 0 if prompt == "Q1" else sum(map(ord, completion))

def together(prompts, completions):
    return [{"score": 0, "prompts": len(set(prompts))}] * len(completions)
"""
PLACES = {
    "colocated": ["rollout.offload_base=true"],
    "apart": ["rollout.colocate=false", "rollout.merge_lora=false"],
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))


@pytest.fixture
def settings(tmp_path):
    """The rows are Q0, Q1 and so on, in order. Q0's episodes wait after their first turn: for a step, or a file."""

    def waiting_for(what):
        rows = [{"prompt": f"Q{n}", "waits_for": "0" if n else what} for n in range(20)]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (tmp_path / "game.py").write_text(CODE)
        data = [f"data.train={tmp_path}/rows.jsonl", "data.shuffle=false", "train.batch_size=2", "grpo.group_size=2"]
        game = [f"grpo.environment={tmp_path}/game.py:Game", f"grpo.reward={tmp_path}/game.py:score"]
        return [*data, *game, "grpo.max_turns=2", "grpo.tool_timeout=30"]

    return waiting_for


@pytest.fixture(params=PLACES)
def place(request):
    if request.param == "apart" and torch.cuda.device_count() == 1:
        pytest.skip("needs a second GPU")
    return PLACES[request.param]


def steps_of(run):
    """The step in which each prompt was trained. Each must have had one whole group, and no failure."""
    rows = read_rollouts(run)
    assert set(Counter(row["prompt"] for row in rows).values()) == {2}
    assert not [row["failure"] for row in rows if row["failure"]]
    return {row["prompt"]: row["step"] for row in rows}


def test_a_group_is_scored_and_replaced_while_another_still_samples(world, recipe, settings, tmp_path):
    run = train_here(
        world, recipe, tmp_path / "run", *settings("started-Q2"), "grpo.resample_rounds=1", "train.steps=1"
    )
    assert steps_of(run) == {"Q0": 1, "Q2": 1}


def test_a_reward_that_takes_a_batch_gets_it_whole_and_the_others_do_not_wait(world, recipe, settings, tmp_path):
    rewards = f"grpo.reward=[{tmp_path}/game.py:score, {tmp_path}/game.py:together]"
    run = train_here(world, recipe, tmp_path / "run", *settings("scored-Q1"), rewards, "train.steps=1")
    assert steps_of(run) == {"Q0": 1, "Q1": 1}
    [line] = read_metrics(run)
    assert (line["reward/together/prompts"], line["staleness"]) == (2, 0)


def test_steps_go_on_past_a_slow_group_until_its_deadline(world, recipe, settings, place, tmp_path, caplog):
    more = ["rollout.overlap=3", "train.steps=7", f"data.eval={tmp_path}/held.jsonl", "train.eval_every=2"]
    (tmp_path / "held.jsonl").write_text('{"prompt": "Held", "waits_for": "0"}\n')
    run = train_here(world, recipe, tmp_path / "run", *settings("3"), *place, *more)
    steps, lines = steps_of(run), read_metrics(run)
    assert steps.keys() == {f"Q{n}" for n in range(14)} and steps["Q0"] == 4
    assert max(line["staleness"] for line in lines) == lines[3]["staleness"] == 3
    assert [row["staleness"] for row in read_rollouts(run) if row["prompt"] == "Q0"][:1] == [3]
    assert all(0 <= line[f"{side}_idle_fraction"] <= 1 for line in lines for side in ("trainer", "sampler"))
    assert lines[0]["trainer_idle_fraction"] > 0
    checked = [line["sampler_kl"] for line in lines if "sampler_kl" in line]
    assert len(checked) > 1 and max(checked) < KL_LIMIT < 0.01 < max(line["rollout_kl"] for line in lines)
    assert "far from the trainer's" not in caplog.text


def test_age_does_not_hide_a_sampler_that_ignores_updates(world, recipe, place, tmp_path, monkeypatch, caplog):
    sync, calls = TransformersSampler.sync, count(1)

    def stuck(self, spec, weights, version):
        if next(calls) == 1:
            sync(self, spec, weights, version)
        self._adapters[version] = LoadedAdapter()

    monkeypatch.setattr("lorafit.rl.check_sync", lambda _: None)
    monkeypatch.setattr(TransformersSampler, "sync", stuck)
    lines = read_metrics(train_here(world, recipe, tmp_path, *place, "rollout.overlap=2", "train.steps=7"))
    assert max(line.get("sampler_kl", 0) for line in lines) > 0.01
    assert "sampler_kl is" in caplog.text


@pytest.mark.parametrize("afterwards", ["rollout.overlap=3", "rollout.overlap=false"])
def test_a_resumed_run_trains_each_prompt_once(world, recipe, settings, tmp_path, afterwards):
    words, steps = [*settings("2"), "train.steps=6", "rollout.overlap=3"], count(1)
    train_here(world, recipe, tmp_path / "run", *words, told_to_stop=lambda: next(steps) == 2)
    assert "Q0" not in steps_of(tmp_path / "run")
    train_here(world, recipe, tmp_path / "run", *words, afterwards, resume=True)
    assert steps_of(tmp_path / "run").keys() == {f"Q{n}" for n in range(12)}


def test_dynamic_sampling_drops_only_groups_without_signal(world, recipe, settings, tmp_path):
    more = ["rollout.overlap=2", "grpo.resample_rounds=3", "grpo.tis_cap=null", "train.steps=4"]
    run = train_here(world, recipe, tmp_path / "run", *settings("2"), *more)
    assert steps_of(run).keys() == {f"Q{n}" for n in range(9)} - {"Q1"}
    assert read_metrics(run)[2]["clip_fraction"] > 0  # The ratio is to the sampler's log-probs.


def test_two_ranks_distil_ahead_of_a_sampler_of_its_own(two_ranks, recipe, tmp_path):
    teacher = save_random_adapter(recipe, tmp_path / "teacher", seed=2)
    more = ["task=distill", f"distill.teacher={teacher}", "rollout.colocate=false", "rollout.overlap=true"]
    lines = read_metrics(train_on(two_ranks, recipe, tmp_path / "run", *more, "parallel.tensor=2"))
    assert [line["staleness"] for line in lines[:2]] == [0, 1] and all(line["teacher_kl"] > 0 for line in lines)
    assert max(line.get("sampler_kl", 0) for line in lines) < KL_LIMIT < lines[1]["rollout_kl"]
