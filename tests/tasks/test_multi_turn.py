"""GRPO over several turns on a tiny model, with the transformers sampler."""

from itertools import count

import pytest

from lorafit.errors import RunError
from lorafit.runs.report import report_page
from tests.commands import read_metrics, train_here
from tests.engines import evaluate_on, train_on
from tests.grpo import KL_LIMIT, check_multi_turn, make_project, multi_turn, read_rollouts
from tests.tokenizer import TEMPLATE

# It drops the capitals from earlier replies, so most turns start a new sequence.
REWRITING = TEMPLATE.replace("message.content", "message.content | lower")

FOREIGN = """\
import threading

class Counted:
    bonus = 2

    def reset(self):
        self.lock, self.replies = threading.Lock(), []

    def step(self, reply):
        self.replies.append(reply)
        return "more", len(reply), False

def for_trl(completions, completion_ids, environments, trainer_state, log_metric, **_):
    for messages, environment in zip(completions, environments, strict=True):
        assert [each["content"] for each in messages[::2]] == environment.replies and environment.bonus == 2
    log_metric("done", trainer_state.global_step / trainer_state.max_steps)
    log_metric("ids", sum(map(len, completion_ids)) / len(completions))
    return [None] * len(completions)

def for_verl(solution_str, extra_info):
    return {"score": 0, "turns": extra_info["num_turns"], "length": len(solution_str)}

def ours(messages, completion_ids):
    return {"score": 0, "messages": len(messages), "ids": len(completion_ids)}
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    return make_project(tmp_path_factory.mktemp("project"), tiny("qwen3"))


@pytest.fixture(scope="module")
def settings(recipe):
    held_out = f"data.eval={recipe.parent}/eval.jsonl"
    return [*multi_turn(recipe.parent), held_out, "grpo.steps_per_rollout=2", "grpo.kl_coef=0.1"]


@pytest.fixture(scope="module")
def unbroken(world, recipe, settings):
    return train_here(world, recipe, recipe.parent / "unbroken", *settings)


def figures(run):
    return [line[name] for line in read_metrics(run) for name in ("loss", "grad_norm", "reward", "turns", "tokens")]


def test_the_trainer_scores_what_was_sampled_and_the_run_shows_it(unbroken):
    lines, rows = check_multi_turn(unbroken), read_rollouts(unbroken)
    assert all(line["turns"] <= 3 and line["tool_calls"] == line["tool_errors"] == 0 for line in lines)
    assert lines[-1]["eval_turns"] > 2
    for row in rows:
        replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        assert row["rewards"]["environment"] == sum(map(str.isdigit, "".join(replies)))
        assert row["reward"] == row["rewards"]["environment"] + sum(map(str.isupper, replies[-1])) / 8
        assert (row["turns"], row["completion"]) == (len(replies), replies[-1])
    page = report_page([unbroken])
    assert "&lt;b&gt;more" in page and "<b>more" not in page


def test_a_template_that_rewrites_history_trains_each_turn_as_it_was_served(
    world, recipe, settings, unbroken, tmp_path
):
    (tmp_path / "lower.jinja").write_text(REWRITING)
    more = [
        f"model.chat_template={tmp_path}/lower.jinja",
        "rollout.merge_lora=false",
        "train.steps=2",
        "grpo.reward=[]",
    ]
    lines = read_metrics(train_here(world, recipe, tmp_path / "run", *settings, *more))
    assert max(line["rollout_kl"] for line in lines) < KL_LIMIT
    assert lines[0]["tokens"] > 1.5 * read_metrics(unbroken)[0]["tokens"]
    assert lines[0]["computed_tokens"] < lines[0]["tokens"] / 1.5


def test_a_run_stopped_with_episodes_waiting_resumes_on_other_ranks(
    world, two_ranks, recipe, settings, unbroken, tmp_path
):
    steps = count(1)
    train_here(world, recipe, tmp_path, *settings, told_to_stop=lambda: next(steps) == 1)
    train_on(two_ranks, recipe, tmp_path, *settings, resume=True)
    assert figures(tmp_path) == pytest.approx(figures(unbroken), rel=1e-3, abs=1e-5)


def test_eval_runs_episodes(world, unbroken):
    result = evaluate_on(world, unbroken)
    assert result.adapter.mean == pytest.approx(read_metrics(unbroken)[-1]["eval_reward"])


def test_rewards_of_every_style_get_the_whole_episode(world, recipe, settings, tmp_path):
    (file := tmp_path / "foreign.py").write_text(FOREIGN)
    settings = [*settings, f"grpo.environment={file}:Counted", "grpo.steps_per_rollout=1", "train.steps=2"]
    trl = f"{{name: '{file}:for_trl', style: trl}}"
    run = train_here(world, recipe, tmp_path / "all", *settings, f"grpo.reward=[{trl}, {file}:for_verl, {file}:ours]")
    lines = [line for line in read_metrics(run) if "reward" in line]
    assert [line["reward/for_trl/done"] for line in lines] == [0, 0.5]
    assert all(line["reward/for_trl/ids"] > line["reward/ours/ids"] + 8 for line in lines)  # with the observations
    for row in read_rollouts(run):
        parts, texts = row["rewards"], [message["content"] for message in row["messages"]]
        assert (parts["ours/messages"], parts["for_verl/turns"]) == (len(texts), 2 * row["turns"])
        between = "\nuser\nmore\nassistant\n"  # the template's own text, less its special tokens
        assert parts["for_verl/length"] == len(between.join(texts[1::2]).replace("<turn>", ""))
        assert parts["ours/ids"] == row["tokens"]
    alone = read_rollouts(
        train_here(world, recipe, tmp_path / "alone", *settings, f"grpo.reward={trl}", "train.steps=1")
    )
    assert all(row["reward"] == row["rewards"]["environment"] for row in alone) and any(row["reward"] for row in alone)


def test_an_episode_that_fails_scores_zero_unless_the_model_never_spoke(world, recipe, settings, tmp_path):
    def with_environment(name):
        return *settings, f"grpo.environment={recipe.parent}/game.py:{name}", "train.steps=2"

    run = train_here(world, recipe, tmp_path / "some", *with_environment("Fragile"))
    failed = [row for row in read_rollouts(run) if row["failure"]]
    assert sum(line["reward_failures"] for line in read_metrics(run)) == len(failed)
    assert {(row["turns"] > 0, row["reward"]) for row in failed} == {(False, None), (True, 0)}
    assert min(row["advantage"] for row in failed) < 0
    with pytest.raises(RunError, match="All 24 episodes failed: step raised ZeroDivisionError"):
        train_here(world, recipe, tmp_path / "all", *with_environment("Broken"))
