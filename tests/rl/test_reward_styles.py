"""Rewards that were written for TRL or verl run as they are, and lorafit's own keep their meaning."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from lorafit.api.objects import store_functions
from lorafit.config.tasks import GrpoConfig
from lorafit.errors import InputError
from lorafit.rl.reward_function import TrainerState
from lorafit.rl.rewards import Rewards
from tests.rl.test_rewards import episode, scored

WHY, HI = {"role": "user", "content": "why"}, {"role": "assistant", "content": "hi"}
VERL_ROW = {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "answer": "3 + 4 = 7", "score": 99}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)


def score(reward, episodes, *state, log_file=None):
    """Functions go as the Python API sends them."""
    grpo = GrpoConfig(reward=store_functions(reward, "grpo.reward"), reward_workers=1)
    with closing(Rewards(grpo, episodes[0].columns, log_file)) as rewards:
        return scored(rewards, episodes, *state)


def trl(function, **keys):
    return {"name": function, "style": "trl", **keys}


def test_trls_own_rewards_give_what_they_give_in_trl(tmp_path):
    from trl import rewards

    functions = {
        "accuracy_reward": rewards.accuracy_reward,
        "think_format_reward": rewards.think_format_reward,
        "cosine_scaled_reward": rewards.get_cosine_scaled_reward(max_len=50),
        "repetition_penalty_reward": rewards.get_repetition_penalty_reward(2),
    }
    rows = [(r"<think>so</think>\boxed{0.5}", r"$\frac12$"), (r"no no no \boxed{3}", "$4$"), ("<think></think>", "?")]
    episodes = [episode(text, solution=solution) for text, solution in rows]
    scores = score([trl(f, weight=2) for f in functions.values()], episodes, log_file=tmp_path / "rewards.log")
    assert [each.reward_parts.get("accuracy_reward") for each in scores] == [
        1,
        0,
        None,
    ]  # it does not apply to the last
    assert [each.reward_parts["think_format_reward"] for each in scores] == [1, 0, 1]
    assert (
        0.5 < scores[0].reward_parts["cosine_scaled_reward"] < 1
        and "cosine_scaled_reward" not in scores[2].reward_parts
    )
    penalties = functions["repetition_penalty_reward"]([each.sampled_tokens for each in episodes])
    assert [each.reward_parts["repetition_penalty_reward"] for each in scores] == penalties
    assert [each.reward for each in scores] == pytest.approx([2 * sum(each.reward_parts.values()) for each in scores])
    assert "gold_parsed: " in (tmp_path / "rewards.log").read_text()


def test_trls_keywords():
    async def check(prompts, completions, trainer_state, log_metric, **kwargs):
        assert (prompts, completions) == ([[WHY]] * 3, [[HI]] * 3)
        assert kwargs.pop("log_extra") and kwargs == {"level": [0, 1, 2], "completion_ids": [[104, 105]] * 3}
        log_metric("calls", 1)
        log_metric("calls", 2)
        return [trainer_state.global_step / trainer_state.max_steps, None, float("nan")]

    first, *others = score(trl(check), [episode("hi", level=n) for n in range(3)], TrainerState(2, 8))
    assert (first.reward, first.reward_parts) == (0.25, {"check": 0.25, "check/calls": 1.5}), first.failure
    assert {(each.reward, each.failure) for each in others} == {(None, "no reward applies: check returned None")}


@pytest.mark.parametrize(
    ("reward", "advice"),
    [
        (lambda completions, **_: [len(each[0]["content"]) for each in completions], "add `style: trl`"),
        (lambda completions, **_: [None], "add `style: trl`"),
        (lambda completions, **kwargs: [kwargs["trainer_state"].global_step], "add `style: trl`"),
        (lambda completion_ids, **_: [len(each) for each in completion_ids], "add `style: trl`"),
        (trl(lambda completions, **_: [len(each.split()) for each in completions]), "remove the style"),
        (lambda completions, **_: [1 / 0], None),
    ],
)
def test_a_failure_that_another_style_explains_says_so(reward, advice):
    [found] = score(reward, [episode("hi")])
    assert advice in found.failure if advice else "`style" not in found.failure


def test_verls_function_is_known_by_its_signature():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0, bonus=0, **kwargs):
        assert (data_source, extra_info["split"], kwargs) == ("sums", "train", {})
        right = solution_str.endswith(ground_truth)
        return {"score": score * right + bonus, "acc": right, "turns": extra_info["num_turns"], "pred": solution_str}

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": len(text), "nan": float("nan"), "list": [1]} for text in solution_strs]

    right, wrong = (episode(text, **VERL_ROW, extra_info={"split": "train", "num_turns": 9}) for text in ("is 7", "8"))
    scores = score([partial(compute_score, bonus=10), {"name": batched, "weight": 0}], [right, wrong])
    assert [each.reward for each in scores] == [11, 10], scores
    assert scores[0].reward_parts == {
        "compute_score": 11,
        "batched": 4,
        "compute_score/acc": 1,
        "compute_score/turns": 2,
    }


def test_verls_function_on_rows_that_are_not_verls():
    def same(solution_str, ground_truth):
        return solution_str == ground_truth

    wrapped = {"name": lambda *args, **kwargs: {"acc": kwargs["ground_truth"]}, "style": "verl"}
    [found] = score([same, wrapped], [episode("7", answer="7")])
    assert found.reward_parts == {"same": 1} and "{'acc': '7'}, which has no `score`" in found.failure


def test_the_conversation_and_its_tokens_go_only_to_a_function_that_names_them(caplog):
    tool = {"role": "tool", "content": "7"}
    rewards = [
        lambda messages, completion_ids: messages == [WHY, HI, tool, HI] and completion_ids == [104, 105],
        lambda completions, messages: [messages == [[WHY, HI, tool, HI]]],
        lambda **kwargs: kwargs == {"prompt": "why", "completion": "hi"},
    ]
    assert score(rewards, [replace(episode("hi"), replies=[HI, tool, HI])])[0].reward == 3
    assert not caplog.text


def test_a_column_keeps_its_name(caplog):
    rewards = [lambda completion, messages: messages, lambda solution_str: solution_str]
    assert score(rewards, [episode("hi", messages=2, solution_str=3)])[0].reward == 5
    assert "the data's column `messages`" in caplog.text
    with pytest.raises(InputError, match=r"nothing that was sampled. Set data.ignore_columns=\[messages\]"):
        score(lambda messages: messages[-1] == HI, [episode("hi", messages=[WHY, HI])])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, trainer_state: [], "needs `trainer_state`.*style: trl"),
        (lambda data_source, solution_str: 0, "needs `data_source`.*solution_str, extra_info.*Give every row"),
        (lambda solution_str, ground_truth: 0, "needs `ground_truth`"),
        (trl(lambda completions, environments: []), "needs `environments`. Set grpo.environment"),
    ],
)
def test_what_a_style_cannot_give_is_refused_at_once(reward, message):
    with pytest.raises(InputError, match=message):
        score(reward, [episode("hi")])


def test_a_built_in_reward_takes_no_style():
    with pytest.raises(ValueError, match="takes no style"):
        GrpoConfig(reward=trl("math"))
