"""A failure never looks like success: a service's is tried again, and any other falls on its own completion."""

import asyncio
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import requests

from lorafit.config.tasks import GrpoConfig
from lorafit.rl.episode import Episode, score_failures_as_worst
from lorafit.rl.failures import CallFailure, Retries, failure_from
from lorafit.rl.rewards import Rewards
from tests.rl.test_rewards import episode, scored

REWARDS = """\
import asyncio, os, time, urllib.request
from concurrent.futures import ThreadPoolExecutor

def ask(url):
    return float(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read())

def judged(completion):
    return ask(completion)

async def judged_async(completion):
    return await asyncio.get_running_loop().run_in_executor(threads, ask, completion)

def judged_together(completions):
    return list(threads.map(ask, completions))

def judged_in_pairs(completions):
    return [ask(url) for pair in zip(completions[::2], completions[1::2], strict=True) for url in pair]

threads = ThreadPoolExecutor(32)

async def blocking(completion):
    return eval(completion)

def ours(completions):
    values = [eval(each) for each in completions]
    return [value + len(values) / 100 for value in values]

def trl(completions, **_):
    return ours([each[0]["content"] for each in completions])

def verl(solution_strs):
    return ours(solution_strs)

def skipping(completions):
    return ours([each for each in completions if each.isdecimal()])
"""


class Judge(BaseHTTPRequestHandler):
    """`/STATUS` always answers so. `/busy` takes 4 calls at once, and `/down/N` fails its first N calls."""

    def do_GET(self):
        server, (kind, *rest) = self.server, self.path.split("/")[1:]
        if kind == "drop":
            return
        if kind == "hang":
            server.is_done.wait(2)
            return
        status = int(kind) if kind.isdecimal() else 200
        if kind == "busy" and server.places.acquire(blocking=False):
            time.sleep(0.03)
            server.places.release()
        elif kind == "busy":
            status = 429
        server.calls.append(self.path)
        if kind == "down" and server.calls.count(self.path) <= int(rest[0]):
            status = 503
        self.send_response(status)
        if kind == "429":
            self.send_header("Retry-After", "7")
        self.send_header("Content-Length", "1")
        self.end_headers()
        self.wfile.write(b"1")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.places, server.calls, server.is_done = threading.Semaphore(4), [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_done.set()
        server.shutdown()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("rewards") / "mine.py"
    file.write_text(REWARDS)
    return file


def score(reward, groups, **settings):
    episodes = [replace(episode(text), seed=number) for number, texts in enumerate(groups) for text in texts]
    with closing(Rewards(GrpoConfig(reward=reward, **settings), [])) as scorer:
        return scored(scorer, episodes)


def rewards(scores):
    return [each.reward for each in scores]


def with_aiohttp(url, timeout):
    aiohttp = pytest.importorskip("aiohttp")

    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


def with_openai(url, timeout):
    with pytest.importorskip("openai").OpenAI(base_url=url, api_key="none", max_retries=0, timeout=timeout) as client:
        client.get("/models", cast_to=object)


def with_anthropic(url, timeout):
    anthropic = pytest.importorskip("anthropic")
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=timeout) as client:
        client.get("/models", cast_to=object)


CLIENTS = {
    "httpx": lambda url, timeout: httpx.get(url, timeout=timeout, verify=False).raise_for_status(),
    "requests": lambda url, timeout: requests.get(url, timeout=timeout).raise_for_status(),
    "urllib": lambda url, timeout: urllib.request.build_opener().open(url, timeout=timeout),
    "aiohttp": with_aiohttp,
    "openai": with_openai,
    "anthropic": with_anthropic,
}


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    pytest.fail("it raised nothing")


@pytest.mark.parametrize("client", CLIENTS)
def test_a_services_failure_is_known_from_any_client_however_it_is_wrapped(judge, client):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        errors = {"refused": raised(CLIENTS[client], f"http://127.0.0.1:{unheard.getsockname()[1]}", 30)}
    errors |= {path: raised(CLIENTS[client], f"{judge.url}/{path}", 30) for path in (429, 500, 529, "drop", 400, 404)}
    errors["hang"] = raised(CLIENTS[client], f"{judge.url}/hang", 0.1)
    for name, error in errors.items():
        caused, during = RuntimeError("the judge failed"), KeyError("score")
        caused.__cause__, during.__context__ = error, ExceptionGroup("calls", [ValueError(), error])
        causes = {failure_from(each).cause for each in (error, caused, during)}
        assert causes == {"completion" if name in (400, 404) else "service"}, (name, error)
    assert (failure_from(errors[429]).is_rate_limit, failure_from(errors[429]).retry_after) == (True, 7)


def test_a_sandboxs_errors_and_a_completions_words_are_no_service():
    looped = ValueError()
    looped.__cause__ = looped
    errors = [TimeoutError(), BrokenPipeError(), type("TimeoutException", (Exception,), {})(), looped]
    errors += [subprocess.TimeoutExpired("python", 1), raised(float, "ConnectionError: 503 Service Unavailable")]
    errors += [raised(requests.get, "no url")]
    assert {failure_from(error).cause for error in errors} == {"completion"}


@pytest.mark.parametrize("function", ["judged", "judged_async", "judged_together"])
def test_a_judge_that_takes_four_calls_at_once_costs_no_sample(file, judge, function):
    scores = score(f"{file}:{function}", [[f"{judge.url}/busy"] * 8] * 3, reward_workers=6, retry_timeout=5)
    assert [(each.reward, each.failure) for each in scores] == [(1, None)] * 24


def test_a_service_that_stays_down_leaves_its_samples_out(file, judge):
    urls = [f"{judge.url}/{path}" for path in ("down/2", 503, 400, 200)]
    scores = score(f"{file}:judged", [urls], retry_timeout=4, reward_workers=1)
    assert rewards(scores) == [1, None, 0, 1] and "503" in scores[1].failure
    assert [judge.calls.count(path) for path in ("/down/2", "/400", "/200")] == [3, 1, 1]


def test_a_function_that_takes_only_whole_groups_waits_out_an_outage(file, judge, monkeypatch):
    monkeypatch.setattr("lorafit.rl.rewards.BRIEFLY", 0)
    assert rewards(score(f"{file}:judged_in_pairs", [[f"{judge.url}/down/4"] * 2] * 2, reward_workers=1)) == [1] * 4


@pytest.mark.parametrize(
    ("failure", "answered", "seconds"),
    [
        (CallFailure("", "service"), [], 90),
        (CallFailure("", "service"), [1.0], 22.5),
        (CallFailure("", "service", is_rate_limit=True), [1.0], 90),
        (CallFailure("", "service", retry_after=10**9), [], 90),
    ],
)
def test_a_bad_minute_is_waited_out_with_backoff(monkeypatch, failure, answered, seconds):
    waits = []
    clock = type("Clock", (), {"sleep": waits.append, "monotonic": lambda: 1 + sum(waits)})
    monkeypatch.setattr("lorafit.rl.failures.time", clock)
    results = [*answered, failure]
    assert Retries(GrpoConfig().retry_timeout).settle(lambda calls: calls, results, results) == results
    assert seconds <= sum(waits) < seconds + 9 and len(waits) < 25


def test_calls_that_failed_are_repeated_fewer_at_once():
    def send(calls):
        sizes.append(len(calls))
        return [1.0] * len(calls)

    sizes = []
    assert Retries(1).settle(send, range(32), [CallFailure("", "service")] * 32) == [1.0] * 32
    assert sizes[0] == 1 < sizes[-2] < 8


@pytest.mark.parametrize("style", ["ours", "trl", "verl"])
def test_one_completion_that_breaks_a_batch_function_costs_only_itself(file, style):
    reward = {"name": f"{file}:{style}", "style": "trl" if style == "trl" else None}
    scores = score(reward, [["1", "1 / 0", "2"], ["3", "4"], ["os._exit(3)", "5"]], reward_workers=1)
    assert rewards(scores) == pytest.approx([1.05, 0, 2.05, 3.05, 4.05, 0, 5.05])  # the five are scored together
    assert "ZeroDivisionError" in scores[1].failure and "status 3" in scores[5].failure


def test_a_batch_function_that_hangs_on_a_completion_or_skips_one(file):
    scores = score(f"{file}:ours", [["time.sleep(99)"], ["1", "2"]], reward_timeout=0.2, reward_workers=2)
    assert rewards(scores) == pytest.approx([0, 1.02, 2.02]) and "reward_timeout" in scores[0].failure
    assert rewards(score(f"{file}:skipping", [["1", "x", "2"]], reward_workers=1)) == pytest.approx([1.02, 0, 2.02])


def test_an_async_call_that_ends_its_process_takes_no_other_with_it(file):
    scores = score(f"{file}:blocking", [["1", "os._exit(3)", "time.sleep(99)", "2"]], reward_timeout=0.5)
    assert rewards(scores) == [1, 0, 0, 2] and [bool(each.failure) for each in scores] == [False, True, True, False]


def test_an_outage_of_one_reward_does_not_excuse_the_failure_of_another(file, judge):
    both = [f"{file}:judged", f"{file}:blocking"]
    [found] = score(both, [[f"{judge.url}/503"]], retry_timeout=0, reward_workers=1)
    assert found.reward == 0 and "SyntaxError" in found.failure


def test_a_failure_has_the_rounds_worst_in_every_part_though_the_round_grows():
    def figures(episodes):
        return [(each.reward, each.reward_parts) for each in episodes]

    good = Episode(reward=1.0, reward_parts={"right": 1.0, "right/acc": 1.0, "brief": 0.0})
    bad = Episode(reward=-2.0, reward_parts={"right": -1.0, "brief": -1.0})
    failed, left_out = Episode(reward_parts={"brief": -0.5}), Episode()
    failed.fail(CallFailure("raised"), leave_out=False)
    left_out.fail(CallFailure("is down", "service"), leave_out=False)
    others = figures([good, bad, left_out])
    score_failures_as_worst([good, failed])
    assert figures([failed]) == [(0, {"right": 0.0, "right/acc": 0.0, "brief": -0.5})]
    score_failures_as_worst([good, failed, bad, left_out])
    assert figures([failed]) == [(-2, {"right": -1.0, "right/acc": 0.0, "brief": -0.5})]
    assert figures([good, bad, left_out]) == others and others[2] == (None, {})
