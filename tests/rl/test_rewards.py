import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from lorafit.config.tasks import GrpoConfig
from lorafit.errors import InputError
from lorafit.rl import Episode, Turn, built_in
from lorafit.rl.reward_function import TrainerState
from lorafit.rl.rewards import Rewards
from lorafit.sampling.protocol import Completion

REWARDS = '''\
from __future__ import annotations
import asyncio, dataclasses, multiprocessing, os, pathlib, signal, subprocess, sys, time
from neighbour import BONUS

@dataclasses.dataclass
class Verdict:
    value: float

def length(completion, **_):
    print("a reward may print")
    return len(completion)

def columns(prompt, answer, bonus=BONUS):
    return Verdict(len(prompt) + answer + bonus).value

def whole_batch(prompts, completions, answer):
    import numpy
    return numpy.array([len(p + c) + a for p, c, a in zip(prompts, completions, answer)])

def short_batch(completions):
    return [1.0]

def acts(completion):
    return eval(completion)

def alarmed():
    def ring(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(30)
    except TimeoutError:
        return 0.25

def meets(completion, folder):
    """Returns only once another call is under way."""
    pathlib.Path(folder, completion).touch()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.01)
    return 1

def forks(seconds):
    child = multiprocessing.Process(target=lambda: os.system(f"sleep {seconds}"))
    child.start()
    return child

async def waits_async(completion):
    await (await asyncio.create_subprocess_exec("sleep", completion)).wait()

everyone = asyncio.Barrier(20)

async def meets_async(completion):
    await (asyncio.sleep(60) if completion == "hang" else everyone.wait())
    return 1 / len(completion)

not_callable = 3
'''


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my rewards")
    (folder / "neighbour.py").write_text("BONUS = 100")
    (folder / "math.py").write_text(REWARDS)
    return folder / "math.py"


def episode(completion, is_cut=False, **columns):
    asked, replies = [{"role": "user", "content": "why"}], [{"role": "assistant", "content": completion}]
    ids = list(completion.encode())
    turn = Turn([0], Completion(ids, [-1.0] * len(ids), is_cut, ""))
    return Episode(columns, asked, replies, [turn], completion, response_ids=ids, response=completion)


def scored(rewards, episodes, state=None):
    rewards.score(episodes, state or TrainerState(1, 1))
    return episodes


def score(reward, completions, timeout=30, **columns):
    with closing(Rewards(GrpoConfig(reward=reward, reward_timeout=timeout), columns)) as rewards:
        return scored(rewards, [episode(text, **columns) for text in completions])


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("3 + 4 = 7\n#### 7", "She has 3 + 4.\n#### 7", 1),
        ("#### 7\nThat took 2 steps.", 7, 1),
        ("#### 1. Add them up\nThe total is 1,234.", "#### 1234", 1),
        (r"So \boxed{\$1{,}250.00} for 5 days", "1,250", 1),
        ("It falls to -$5.", "-5", 1),
        ("pages 3-5", "5", 1),
        ("about .5", "0.50", 1),
        ("Either 7 or 8", "7", 0),
        ("17", "7", 0),
        ("I do not know", "0", 0),
    ],
)
def test_gsm8k(completion, answer, expected):
    assert built_in.gsm8k(completion, answer) == expected


def test_math_compares_values_not_text():
    texts = [r"so \boxed{0.5}", r"The answer is $\frac{2}{4}$", r"\boxed{2}", "no idea"]
    for answer in (r"\frac{1}{2}", r"Halve it: $\boxed{\frac12}$."):
        assert [each.reward for each in score("math", texts, answer=answer)] == [1, 1, 0, 0]


def test_exact_match_and_regex():
    rewards = ["exact_match", {"name": "regex", "weight": 0.1, "args": {"pattern": "<think>.*</think>"}}]
    texts = [" 8\n", "<think>\n9?\n</think>\n8", "8."]
    assert [each.reward for each in score(rewards, texts, answer=8)] == [1, 1.1, 0]


@pytest.mark.parametrize(("reward", "answer"), [("gsm8k", "unknown"), ("exact_match", None), ("math", "")])
def test_an_unusable_reference_is_a_failure_and_not_a_zero(reward, answer):
    [found] = score(reward, ["None"], answer=answer)
    assert found.reward is None
    assert "answer" in found.failure


def test_no_column_tells_a_built_in_reward_how_the_reply_ended():
    columns = {"answer": 6, "truncated": False, "starts_in_reasoning": True}
    with closing(Rewards(GrpoConfig(reward="gsm8k"), columns)) as rewards:
        both = [episode("1 + 5 = 6 in", is_cut, **columns) for is_cut in (False, True)]
        assert [each.reward for each in scored(rewards, both)] == [1, 0]


def test_a_weighted_list_of_every_form(file):
    rewards = [
        f"{file}:length",
        {"name": f"{file}:columns", "weight": -2},
        {"name": f"{file}:columns", "weight": 0, "args": {"bonus": 0}},
        {"name": f"{file}:whole_batch", "weight": 0.5},
    ]
    first, second = score(rewards, ["a", "abc"], answer=10, level="unused")
    assert first.reward_parts == {"length": 1, "columns_2": 113, "columns_3": 13, "whole_batch": 14}
    assert (first.reward, second.reward) == (1 - 226 + 7, 3 - 226 + 8)


def test_a_sample_whose_reward_fails_scores_zero_alone(file):
    failures = {
        "time.sleep(60)": "reward_timeout",
        "9**9**9": "reward_timeout",  # never lets go of the GIL
        "1 / 0": "ZeroDivisionError: division by zero (" + str(file),
        "float('-inf')": "returned -inf",
        "'1'": "returned '1'",
        "[1]": "returned a list",
        "os._exit(3)": "status 3",
        "sys.exit(0)": "ended its process",
        "sys.exit(4)": "status 4",
        "sys.exit('no judge')": "no judge",
        "os.kill(os.getpid(), signal.SIGKILL)": "killed by SIGKILL",
        "os.kill(os.getpid(), 37)": "killed by signal 37",
        "int(chr(0xD83D).encode())": "UnicodeEncodeError",
        "sys.exit(chr(0xD83D))": "status 1: ?",
    }
    scores = score(f"{file}:acts", [*failures, "alarmed()", "True", "0", "None", "float('nan')"], timeout=2)
    assert [each.reward for each in scores] == [0] * len(failures) + [0.25, 1.0, 0.0, None, None]
    for each, reason in zip(scores, failures.values(), strict=False):
        assert reason in each.failure


def sleeping(seconds):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", seconds]]


@pytest.fixture
def seconds():
    """A length of sleep that tells this test's processes from any other's."""
    return f"90.{time.time_ns()}"


def test_a_reward_ends_on_time_with_every_process_that_it_started(file, seconds):
    failures = {
        f"forks('{seconds}').join()": "reward_timeout",
        f"os.system('timeout 99 sleep {seconds}')": "reward_timeout",
        f"subprocess.run(['sleep', '{seconds}'], start_new_session=True)": "reward_timeout",
        f"forks('{seconds}') and os._exit(3)": "status 3",
        f"forks('{seconds}') and sys.exit(3)": "status 3",
    }
    with closing(Rewards(GrpoConfig(reward=f"{file}:acts", reward_timeout=2), [])) as rewards:
        scores = scored(rewards, [episode(text) for text in failures])
        assert all(reason in each.failure for each, reason in zip(scores, failures.values(), strict=True)), scores
        assert not sleeping(seconds)


def test_an_async_reward_that_times_out_leaves_no_process(file, seconds):
    with closing(Rewards(GrpoConfig(reward=f"{file}:waits_async", reward_timeout=1), [])) as rewards:
        assert "reward_timeout" in scored(rewards, [episode(seconds)])[0].failure
        assert not sleeping(seconds)


def test_a_killed_run_leaves_no_process_of_a_reward(seconds):
    script = "import os; from lorafit.rl.sandbox import CodeWorker; "
    script += f"CodeWorker.start().run(99, os.system, 'setsid sleep {seconds}')"
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        while not (found := sleeping(seconds)):
            assert run.poll() is None
            time.sleep(0.05)
        run.kill()
    assert not psutil.wait_procs(found, timeout=30)[1]


def test_what_a_reward_prints_goes_to_its_log(file, tmp_path, capfd):
    with closing(Rewards(GrpoConfig(reward=f"{file}:length"), [], tmp_path / "logs/rewards.log")) as rewards:
        scored(rewards, [episode("")])
    assert (tmp_path / "logs/rewards.log").read_text() == "a reward may print\n" and not capfd.readouterr().out
    assert (tmp_path / "logs/rewards.log").stat().st_mode & 0o077 == 0  # it may hold rows or keys


def test_a_batch_function_must_score_every_sample(file):
    assert {each.failure for each in score(f"{file}:short_batch", ["x", "y"])} == {
        "short_batch did not return one reward for each completion"
    }


def test_calls_run_at_the_same_time(file, tmp_path):
    assert [each.reward for each in score(f"{file}:meets", ["a", "b"], folder=str(tmp_path))] == [1, 1]


def test_async_calls_run_together_and_time_out_alone(file):
    scores = score(f"{file}:meets_async", ["hang", "", *["ab"] * 19], timeout=1)
    assert [each.reward for each in scores] == [0, 0, *[0.5] * 19]
    assert "reward_timeout" in scores[0].failure
    assert "ZeroDivisionError" in scores[1].failure


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"name": "gsm8k"}, "gsm8k needs `answer`, but it is called with the keywords prompt, completion, level"),
        ({"name": "regex"}, "needs `pattern`"),
        ({"name": "regex", "args": {"pattern": "("}}, "not a regular expression"),
        ({"name": "regex", "args": {"pattern": "a", "flags": 1}}, "no parameter `flags`"),
        ({"name": "FILE:not_callable"}, "not a callable"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_at_once(file, reward, message):
    before = psutil.Process().children()
    with pytest.raises(InputError, match=message):
        Rewards(GrpoConfig(reward=reward | {"name": reward["name"].replace("FILE", str(file))}), ["level"])
    assert psutil.Process().children() == before


@pytest.mark.parametrize(("source", "message"), [("\nimport nowhere", r"nowhere.*line 2"), ("exit()", "exits")])
def test_a_file_that_fails_to_import_is_refused(tmp_path, source, message):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(InputError, match=message):
        Rewards(GrpoConfig(reward=f"{tmp_path}/broken.py:score"), [])
