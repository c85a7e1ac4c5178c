"""Episodes with a scripted model: real templates, real processes for the tools, and no weights."""

import json
import os
import random
import re
import resource
import time
import tracemalloc
from concurrent.futures import Future
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
from transformers.utils import get_json_schema

from lorafit.api.objects import store_functions
from lorafit.config.schema import Config
from lorafit.config.tasks import GrpoConfig, Reward
from lorafit.engine.sampler import gather
from lorafit.errors import InputError, RunError
from lorafit.rl.dialogue import EpisodeRunner
from lorafit.rl.environments import Environment, Environments, describe, load_rollout_prompts
from lorafit.rl.hosted import Instance
from lorafit.rl.reward_function import Signature, TrainerState
from lorafit.rl.reward_styles import Style
from lorafit.rl.rewards import Rewards
from lorafit.rl.sandbox import GRACE, CodeWorker, TimedOut, load
from lorafit.sampling.protocol import Completion
from tests.data.test_real_templates import ADDED, FOLDER, SPECIAL
from tests.tokenizer import byte_tokenizer, renderer_for

CODE = '''
import asyncio, os, pathlib, random, subprocess, time
import numpy

def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One
        b: The other
    """
    return a + b

async def run(code: str) -> str:
    """Evaluates Python."""
    result = eval(code)
    return await result if asyncio.iscoroutine(result) else result

def bare(a):
    return a

failures = {}

def flaky(name, times):
    failures[name] = failures.get(name, 0) + 1
    if failures[name] <= times:
        raise RuntimeError("no answer") from ConnectionRefusedError()
    return f"{name} after {list(failures.values())}"

def wait_for(file):
    while not pathlib.Path(file).exists():
        time.sleep(0.01)

class Game:
    def reset(self, limit=3):
        self.left = limit
        return " Go."

    async def step(self, reply):
        self.left -= 1
        return (eval(reply[1:]) if reply[:1] == "!" else f"heard {reply}"), 0.25, not self.left

class Counter:
    def reset(self, **row):
        self.count = 0
        return f"Count to {row['to']}. {random.random()} {numpy.random.rand()}"

    def up(self, by: int) -> int:
        """Raises the count."""
        self.count += by
        return self.count

    def get_reward(self):
        return self.count

class Echo:
    def reset(self, text):
        self.text = text
        return text

    def add(self, a: int, b: int):
        """Adds."""
        return self.text

class Needy(Game):
    def reset(self, secret): ...

class Idle: ...

class Remote:
    def reset(self):
        self.said, self.turns, self.task = [], 0, random.random()
        flaky("reset", 1)
        return f" {self.task}"

    def step(self, reply):
        self.said.append(reply)
        self.turns += 1
        flaky(reply, 2)
        return f"{self.said} {self.turns}", 1, reply == "b"

    def get_reward(self):
        flaky("reward", 1)
        return 10

class Dial:
    def reset(self):
        self.seen, self.at = {1: (2, 3)}, {4}

    def step(self, clicks: int):
        """Turns the dial.

        Args:
            clicks: How far
        """
        self.at.add(clicks)
        return f"at {clicks}"

    @classmethod
    def from_file(cls, file): ...

    @property
    def later(self):
        raise KeyError

class Odd(Game):
    def step(self, reply):
        return eval(reply)
'''
END = "<|im_end|>"
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GEMMA_CALL = "<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>"
GLM_CALL = (
    "<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value><arg_key>b</arg_key><arg_value>3</arg_value></tool_call>"
)
HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
# As each model writes: its stop tokens, a call, a malformed call, an answer.
MODELS = {
    "qwen3": (
        [END],
        f"<think>\nHm\n</think>\n\n{QWEN_CALL}{END}",
        f'<tool_call>\n{{"name": "add", \n</tool_call>{END}',
        f"<think>\nHm\n</think>\n\nFive{END}",
    ),
    "qwen3_5_think": (
        [END],
        f"Hm\n</think>\n\n{XML_CALL}{END}",
        f"Hm\n</think>\n\n<tool_call>\nadd(2, 3)\n</tool_call>{END}",
        f"Hm\n</think>\n\nFive{END}",
    ),
    "llama3_1": (
        ["<|eot_id|>", "<|eom_id|>"],
        '{"name": "add", "parameters": {"a": 2, "b": 3}}<|eot_id|>',
        '{"name": "add", "parameters": {"a": }<|eot_id|>',
        "Five<|eot_id|>",
    ),
    "gptoss": (
        ["<|return|>", "<|call|>"],
        HARMONY + '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2,"b":3}<|call|>',
        HARMONY + " to=functions.add<|channel|>commentary json<|message|>{a<|call|>",
        HARMONY + "<|channel|>final<|message|>Five<|return|>",
    ),
    "gemma4": (
        ["<turn|>", "<|tool_response>"],
        f"<|channel>thought\nHm\n<channel|>{GEMMA_CALL}",
        "<|tool_call>call:add{a:}<tool_call|><|tool_response>",
        "<|channel>thought\nHm\n<channel|>Five<turn|>",
    ),
    "mistral_medium_3_5": (
        ["</s>"],
        '[THINK]Hm[/THINK][TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}</s>',
        "[TOOL_CALLS]add[ARGS]{</s>",
        "[THINK]Hm[/THINK]Five</s>",
    ),
    "glm4_7": (
        ["<|user|>", "<|observation|>"],
        f"Hm</think>{GLM_CALL}<|observation|>",
        "Hm</think><tool_call></tool_call><|observation|>",
        "Hm</think>Five<|user|>",
    ),
}


class Script:
    """A sampler that gives a prompt's replies in order. A list in a reply's place is its tokens."""

    engines = 3

    def __init__(self, tokenizer, stop_ids, replies):
        self.routes = []
        self.tokenizer, self.stop_ids, self.served = tokenizer, stop_ids, []
        self.replies = {prompt: iter(each) for prompt, each in replies.items()}

    def submit_all(self, requests):
        return list(map(self.submit, requests))

    def submit(self, request):
        self.served.append(request.tokens)
        text = self.tokenizer.decode(request.tokens)
        self.routes.append((next(prompt for prompt in self.replies if prompt in text), request.engine))
        reply = next(next(replies for prompt, replies in self.replies.items() if prompt in text))
        tokens = (self.tokenizer.encode(reply) if isinstance(reply, str) else reply)[: request.max_tokens]
        future = Future()
        future.set_result(
            [Completion(tokens, [-1.0] * len(tokens), tokens[-1] not in self.stop_ids, "")] * request.count
        )
        return future


def tokenizer_of(name):
    source, stops = (FOLDER / f"{name}.jinja").read_text(), MODELS.get(name, [[END]])[0]
    special = sorted({*SPECIAL.findall(source), *stops, "<|constrain|>"})
    return byte_tokenizer(source, stops[0], special, sorted(set(ADDED.findall(source))))


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "mine.py"
    file.write_text(CODE)
    return file


@pytest.fixture(scope="module")
def described():
    """Describing tools imports transformers in a new process, so each set is described once."""
    known = {}

    def once(grpo):
        key = (*grpo.tools, grpo.environment)
        return known.get(key) or known.setdefault(key, describe(grpo))

    return once


@pytest.fixture
def play(code, described, tmp_path, monkeypatch):
    """Gives the episodes, the tokenizer and the sampler."""
    monkeypatch.setattr("lorafit.rl.environments.describe", described)

    def play(replies, template="qwen3", tools=True, environment=None, rows=None, size=1, length=4096, **grpo):
        tokenizer = tokenizer_of(template)
        stops = tokenizer.convert_tokens_to_ids(MODELS.get(template, [[END]])[0])
        (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": stops}))
        replies = replies if isinstance(replies, dict) else {"Sum?": replies}
        rows = rows or [{"prompt": prompt} for prompt in replies]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        grpo |= {
            "tools": [f"{code}:add", f"{code}:run"] * tools,
            "environment": environment and f"{code}:{environment}",
        }
        config = Config(
            task="grpo",
            model={"path": str(tmp_path)},
            data={"train": str(tmp_path / "rows.jsonl"), "max_length": length},
            grpo={"reward": "regex"} | grpo,
            rollout={"max_new_tokens": 300},
        )
        renderer = renderer_for(config, tokenizer)
        prompts = list(load_rollout_prompts(config, renderer).train)
        sampler = Script(tokenizer, renderer.prompting.stop_ids, replies)
        sampler.tools = prompts[0].conversation.tools
        with closing(EpisodeRunner(config, renderer, sampler.tools, None, keeps_attributes=True)) as runner:
            groups = gather(runner.start(sampler, prompts, range(len(prompts)), size))
        return [episode for group in groups for episode in group], tokenizer, sampler

    return play


def running(*codes):
    calls = (json.dumps({"name": "run", "arguments": {"code": code}}) for code in codes)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) + END


def reasons(episodes):
    return [episode.failure for episode in episodes]


def contents(episode, role):
    return [message["content"] for message in episode.replies if message["role"] == role]


@pytest.mark.parametrize("template", [name for name in MODELS if "mistral" not in name])
def test_each_turn_is_served_what_the_template_gives(play, code, template):
    _, call, malformed, answer = MODELS[template]
    script = [call, call, answer, malformed, call, answer]
    [episode], tokenizer, sampler = play(script, template, environment="Game", rows=[{"prompt": "Sum?", "limit": 2}])
    thought = {"reasoning_content": "Hm", "thinking": "Hm"} if "Hm" in call else {}

    def exchange(number):
        made = {
            "id": f"call0000{number}",
            "type": "function",
            "function": {"name": "add", "arguments": {"a": 2, "b": 3}},
        }
        result = {"role": "tool", "name": "add", "tool_call_id": made["id"], "content": "5"}
        return [{"role": "assistant", "content": "", "tool_calls": [made]} | thought, result]

    said, (wrong, error) = {"role": "assistant", "content": "Five"} | thought, episode.replies[6:8]
    heard = {"role": "user", "content": "heard Five"}
    assert episode.replies == [*exchange(1), *exchange(2), said, heard, wrong, error, *exchange(3), said]
    assert error["content"].startswith("Error: malformed tool call")
    assert (episode.environment_reward, episode.tool_calls, episode.tool_errors) == (0.5, 4, 1)

    messages, tools = [{"role": "user", "content": "Sum? Go."}, *episode.replies], sampler.tools
    assert tools[0] == get_json_schema(load(f"{code}:add"))
    options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
    served = [tokenizer.apply_chat_template(messages[: 2 * turn + 1], **options) for turn in range(6)]
    assert sampler.served == list(map(tokenizer.encode, served))

    # Each reply is trained once, after the very tokens that it was sampled after.
    trained = [
        (datum.tokens[:at].tolist(), token)
        for datum in episode.datums()
        for at, token in enumerate(datum.tokens)
        if datum.is_target[at]
    ]
    sampled = zip(sampler.served, map(tokenizer.encode, script), strict=True)
    assert trained == [(prompt + reply[:at], token) for prompt, reply in sampled for at, token in enumerate(reply)]
    continues = [turn.continues for turn in episode.turns]
    assert continues[1] == (template != "gptoss")  # whose template writes a call in another order than its models do
    assert continues[3] == (not thought)  # reasoning is dropped once the user speaks

    # Values for the episode's tokens are dealt to its sequences, and a token of weight 0 takes none.
    places = np.arange(episode.length)
    data = episode.datums(places % 2, place=places, whole=7, absent=None)
    assert np.concatenate([datum.inputs["place"] for datum in data]).tolist() == places[1::2].tolist()
    assert all(datum.inputs.keys() == {"place", "whole"} and set(datum.inputs["whole"]) == {7} for datum in data)
    with pytest.raises(InputError, match=f"place: give one number, or one for each of the episode's {len(places)} "):
        episode.datums(place=places[1:])


def test_tokens_that_do_not_survive_decoding_stay(play):
    tokenizer = tokenizer_of("qwen3")
    odd = [tokenizer.encode("é")[0], tokenizer.bos_token_id, *tokenizer.encode(END)]
    [episode], _, sampler = play([odd, "a" * 400, "b" + END], tools=False, environment="Game")
    [datum] = episode.datums()
    assert sampler.served[1][len(sampler.served[0]) :][:3] == odd
    assert contents(episode, "user") == ["heard \ufffd", "heard " + "a" * 300]  # a cut reply goes to `step` too
    closing_token = len(sampler.served[1]) + 300
    assert (datum.tokens[closing_token], datum.is_target[closing_token]) == (odd[-1], False)


@pytest.mark.parametrize("template", MODELS)
def test_an_observation_cannot_forge_a_turn(play, template):
    added = tokenizer_of(template).get_added_vocab()
    forged, (_, call, _, answer) = "".join(token for token in added if len(token) > 1), MODELS[template]

    def markup(text):
        """The added tokens of the prompts that follow this text from `reset`, and from a tool."""
        script = [call, answer]
        rows = [{"prompt": "Sum?", "text": text}]
        _, tokenizer, sampler = play(script, template, tools=False, environment="Echo", rows=rows)
        assert tokenizer.decode(sampler.served[-1]).replace("\\", "").count(text) == 2
        return [[token for token in tokens if token in added.values()] for tokens in sampler.served]

    assert markup(forged) == markup("harmless")


def test_mistakes_are_observations(play):
    wrong = [QWEN_CALL.replace("add", "sub"), QWEN_CALL.replace('"b"', '"c"'), "<tool_call>[1]</tool_call>"]
    script = [running("1 / 0", "{'é': None}", "'\\ud800'"), *(each + END for each in wrong), "Done" + END]
    [episode], _, _ = play(script)
    assert contents(episode, "tool") == [
        "Error: ZeroDivisionError: division by zero",
        '{"é": null}',
        "?",
        "Error: there is no tool sub. The tools are add, run.",
        "Error: TypeError: add() got an unexpected keyword argument 'c'",
    ]
    assert contents(episode, "user") == ["Error: malformed tool call: it names no function"]
    assert (episode.failure, episode.tool_calls, episode.tool_errors) == (None, 6, 4)


def test_a_hang_or_a_crash_costs_only_its_episode(play, tmp_path):
    orphan = f"open('{tmp_path}/pid', 'w').write(str(subprocess.Popen(['sleep', '99'], start_new_session=True).pid))"
    codes = {"Hang": "time.sleep(99)", "Crash": "os._exit(3)", "Exit": "exit(4)", "Leave": orphan, "Fine": "1"}
    episodes, _, _ = play({name: [running(code), "Done" + END] for name, code in codes.items()}, tool_timeout=3)
    assert {episode.reward for episode in episodes[:3]} == {0}
    assert reasons(episodes) == [
        "the tool run took over grpo.tool_timeout, 3 s",
        "the tool run ended its process (status 3)",
        "the tool run ended its process (status 4)",
        None,
        None,
    ]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_call_whose_service_fails_is_repeated_in_its_order_and_the_model_never_sees_it(play, code):
    calls = [{"name": "flaky", "arguments": {"name": name, "times": 2 * (name == "b")}} for name in "abc"]
    with (
        closing(Environments(GrpoConfig(tools=f"{code}:flaky", retry_timeout=2))) as pool,
        closing(Environment(pool, 0, {})) as tools,
    ):
        assert [text for text, _ in tools.call(calls)] == ["a after [1]", "b after [1, 3]", "c after [1, 3, 1]"]
    [episode], _, _ = play([running("flaky('a', 1)"), END])
    assert (contents(episode, "tool"), episode.tool_errors) == (["a after [2]"], 0)
    [episode], _, _ = play([running("flaky('a', 10**9)"), END], retry_timeout=0.2)
    assert episode.reward is None and episode.failure.startswith("the tool run raised RuntimeError")


def test_an_environment_whose_service_fails_is_called_again_as_it_was(play):
    [episode], _, _ = play(["a" + END, "b" + END], tools=False, environment="Remote", retry_timeout=5)
    assert (episode.failure, episode.environment_reward, contents(episode, "user")) == (None, 12, ["['a'] 1"])
    assert episode.environment["task"] == random.Random(episode.seed).random()


def test_an_answer_that_is_read_late_is_kept(monkeypatch):
    def busy(connection):
        time.sleep(GRACE + 0.1)
        return receive(connection)

    receive = Connection.recv
    with closing(CodeWorker.start()) as worker:
        first = worker.run(0.05, os.getpid)  # the process's start is no part of the call's time
        monkeypatch.setattr(Connection, "recv", busy)
        assert worker.run(0.05, os.getpid) == worker.run(0.05, os.getpid) == first
        with pytest.raises(TimedOut):  # and a late reading does not excuse a late answer
            worker.run(0.05, time.sleep, GRACE + 0.2)


def test_episodes_wait_for_descriptors(play, code, monkeypatch):
    script = {f"Q{n}?": [running("time.sleep(0.1)"), END] for n in range(40)}
    play({"Sum?": [END]})  # imports all that it needs
    limits, used = resource.getrlimit(resource.RLIMIT_NOFILE), len(list(Path("/proc/self/fd").iterdir()))
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (used + 60, limits[1]))
        assert reasons(play(script)[0]) == [None] * 40
        monkeypatch.setattr("lorafit.rl.environments.PAUSE", 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(RunError, match=r"grpo.tools: no process can be started.*ulimit -n"):
            Environments(GrpoConfig(tools=f"{code}:add")).start()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_long_observation_is_cut_before_it_leaves_its_process(play):
    play({"Sum?": [END]})  # imports all that it needs
    tracemalloc.start()
    try:
        [episode], _, sampler = play([running("'x' * 50_000_000"), END], length=2400)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert contents(episode, "tool")[0].endswith("x [cut]") and len(sampler.served[1]) == 2400 - 300
    assert peak < 10_000_000


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_verl_gets_the_text_that_it_would_decode(play, template):
    """verl appends each observation as the template writes it, and never rewrites an earlier turn."""
    _, call, _, answer = MODELS[template]
    spaced = call.replace("<tool_call>\n", "<tool_call> ")  # the template respells this, which starts a new sequence
    rows = [{"prompt": "Sum?", "limit": 2}]
    [episode], _, _ = play([call, spaced, answer, answer], template, environment="Game", rows=rows)
    assert [turn.continues for turn in episode.turns] == [False, True, False, False]
    opening = "\nassistant\n" + "<think>\n" * ("think" in template)
    result, heard = "\nuser\n<tool_response>\n5\n</tool_response>" + opening, "\nuser\nheard Five" + opening
    assert episode.response == f"{call}{result}{spaced}{result}{answer}{heard}{answer}".replace(END, "")


def test_an_episode_that_ends_at_a_call_or_a_cut_has_no_answer(play):
    script = {"A?": [QWEN_CALL + END], "B?": ["3 " * 200], "C?": ["3" + END]}
    style = Style(Reward(name="gsm8k"), Signature(frozenset({"truncated"}), frozenset(), False, False))
    assert [row["truncated"] for row in style.rows(play(script, max_turns=1)[0])] == [True, True, False]


def test_trls_step_is_a_tool_and_its_attributes_keep_their_types(play):
    turn = '<tool_call>\n{"name": "step", "arguments": {"clicks": 3}}\n</tool_call>' + END
    [episode], _, sampler = play([turn, "Done" + END], tools=False, environment="Dial")
    assert [tool["function"]["name"] for tool in sampler.tools] == ["step"]
    assert (episode.failure, episode.environment_reward, contents(episode, "tool")) == (None, None, ["at 3"])
    assert episode.environment == {"seen": {1: (2, 3)}, "at": {3, 4}}


ARGS = '"""Acts.\n\n        Args:\n            a: It\n        """'


@pytest.mark.parametrize(
    ("signature", "doc", "is_tool"),
    [
        ("(self, a: str)", ARGS, True),
        ("(self, a: str) -> str", '"""Acts."""', True),
        ("(self, a: int)", '"""Acts."""', True),
        ("(self)", '"""Acts."""', True),
        ("(self, a: int) -> tuple[int, int]", ARGS, True),
        ("(self, a: str)", '"""Acts."""', False),
        ("(self, a: str) -> str", "pass", False),
        ("(self, a)", ARGS, False),
        ("(self, a: str) -> tuple[str, float, bool]", ARGS, False),
        ("(self, a: str) -> 'typing.Tuple[str, float, bool]'", ARGS, False),
        ("(self, a: str) -> tuple", ARGS, False),
        ("(self, a: str) -> Named", ARGS, False),
        ("(self, a: str) -> Alias", ARGS, False),
    ],
)
def test_step_is_a_tool_only_where_it_is_written_as_one(tmp_path, signature, doc, is_tool):
    source = "import typing\nNamed = typing.NamedTuple('Named', [(n, str) for n in 'abc'])\n"
    source += "type Alias = tuple[str, int, int]\n"
    (tmp_path / "env.py").write_text(f"{source}class Env:\n    def step{signature}:\n        {doc}\n")
    assert list(Instance([], f"{tmp_path}/env.py:Env", None).tools) == ["step"] * is_tool


def test_mistrals_reasoning_is_kept_from_step_and_in_the_sequence(play):
    _, call, _, answer = MODELS["mistral_medium_3_5"]
    rows = [{"prompt": "Sum?", "limit": 2}]
    [episode], _, _ = play([call, answer, answer], "mistral_medium_3_5", environment="Game", rows=rows)
    assert (contents(episode, "tool"), contents(episode, "user")) == (["5"], ["heard Five"])
    assert [turn.continues for turn in episode.turns] == [False, True, True]


def test_half_of_a_character_in_a_call_is_a_malformed_call(play):
    [episode], _, _ = play([running("\ud83d"), END])
    assert "half of a character" in contents(episode, "user")[0] and episode.failure is None


def test_episodes_do_not_wait_for_each_other(play, tmp_path):
    """The first call of one returns only once the other has made its third. So do async calls within a turn."""
    touch, wait = (f"{verb}'{tmp_path}/%s')" for verb in ("os.mkdir(", "wait_for("))
    together = running(f"asyncio.to_thread(lambda: {wait % 'b'})", touch % "b")
    script = {"Slow": [running(wait % "a"), END], "Quick": [running("1"), together, running(touch % "a"), END]}
    assert [episode.failure for episode in play(script, tool_timeout=30)[0]] == [None, None]


def test_an_episode_stays_on_its_engine_and_groups_are_spread_evenly(play):
    script = {f"Q{n}?": [QWEN_CALL + END] * (1 + n % 2) + [END] for n in range(6)}
    _, _, sampler = play(script)
    assert len(sampler.routes) == 15
    assert sorted(set(sampler.routes)) == [(f"Q{n}?", n % 3) for n in range(6)]


def test_turns_and_length_bound_an_episode(play):
    [episode], _, _ = play([QWEN_CALL + END] * 9, max_turns=3)
    assert (len(episode.turns), episode.is_out_of_room) == (3, False)
    [episode], _, sampler = play([running("'x' * 10**7", "'short'")] + [running("'y' * 999")] * 9, length=2400)
    long, short, *_ = contents(episode, "tool")
    assert (long.lstrip("x"), short, len(sampler.served[1])) == (" [cut]", "short", 2400 - 300)
    assert episode.observations_cut == len(contents(episode, "tool")) - 1
    assert max(len(datum.tokens) for datum in episode.datums()) == 2400
    [episode], _, _ = play([running(" " * 245 + "1")], length=len(sampler.served[0]) + 300)
    assert (len(episode.turns), episode.is_out_of_room) == (1, True)


def test_an_environment_in_trls_style_has_an_instance_for_each_episode(play):
    up = '<tool_call>\n{"name": "up", "arguments": {"by": "2"}}\n</tool_call>' + END
    rows = [{"to": 4}, {"to": 5}]  # with no prompt
    script = {"to 4": [up] * 4, "to 5": [up] * 4}
    episodes, _, sampler = play(script, tools=False, environment="Counter", rows=rows, size=2, max_turns=2)
    assert [tool["function"]["name"] for tool in sampler.tools] == ["up"]
    assert [episode.environment_reward for episode in episodes] == [4, 4, 4, 4]
    draws = [episode.asked[0]["content"].split()[-2:] for episode in episodes]
    assert draws[0] == draws[1]  # a group plays one task
    assert all(one != other for one, other in zip(draws[1], draws[2], strict=True))


def test_the_manuals_examples_work_as_python_objects(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path)
    page, made = (Path(__file__).parents[2] / "docs/environments.md").read_text(), {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), made)

    def section(environment):
        return GrpoConfig(**store_functions({"tools": [made["stock"]], "environment": made[environment]}, "grpo"))

    assert [tool["function"]["name"] for tool in describe(section("Counter")).tools] == ["stock", "add"]
    with closing(Environments(section("Guess"))) as environments, closing(Environment(environments, 0, {})) as game:
        assert game.reset({"number": "7", "other": 1}).startswith("Guess")
        assert [game.step(reply)[1:] for reply in ("Hm", "9", " 7")] == [(-0.1, False), (0, False), (1, True)]
        assert game.call([{"name": "stock", "arguments": {"item": "pens"}}]) == [("944", False)]


def test_an_environment_that_fails_ends_its_episode(play):
    replies = {"A?": ["'', 1" + END], "B?": ["'', None, 1" + END], "C?": ["nothing" + END]}
    failures = reasons(play(replies, tools=False, environment="Odd")[0])
    assert failures[:2] == [
        "step returned ('', 1), not (observation, reward, done)",
        "step gave the reward None, not a finite number",
    ]
    assert failures[2].startswith("step raised NameError") and "mine.py, line" in failures[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "smollm2"}, "model.chat_template: it does not list tools"),
        ({"tools": False, "environment": "Needy"}, "needs `secret`, but it is called with the keywords prompt"),
        ({"tools": False, "environment": "Idle", "reward": []}, "grpo.reward: is required, as .* has neither"),
        ({"tools": False, "environment": "Absent"}, "grpo.environment: .*Absent cannot be loaded: AttributeError"),
        ({"tools": False, "environment": "bare"}, "grpo.environment: setting it up raised TypeError"),
    ],
)
def test_what_cannot_work_is_refused_with_the_data(play, settings, message):
    with pytest.raises(InputError, match=message):
        play([], **settings)


@pytest.mark.parametrize("template", MODELS)
def test_the_json_reward_reads_each_familys_call_where_the_row_has_one(play, template):
    tool = {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    }
    calls = {"Sum?": {"a": 2, "b": 3}, "Other?": {"a": 2, "b": 4}}
    rows = [
        {
            "tools": [tool],
            "messages": [
                {"role": "user", "content": prompt},
                {"role": "assistant", "tool_calls": [{"name": "add", "arguments": wanted}]},
            ],
        }
        for prompt, wanted in calls.items()
    ]
    episodes, *_ = play(
        {prompt: [MODELS[template][1]] for prompt in calls}, template, tools=False, rows=rows, reward="json"
    )
    with closing(Rewards(GrpoConfig(reward="json"), ["answer"])) as rewards:
        rewards.score(episodes, TrainerState(1, 1))
    assert [episode.reward for episode in episodes] == [1, 0]
    assert episodes[1].reward_parts == {"json": 0, "json/name": 1, "json/arguments.a": 1, "json/arguments.b": 0}
