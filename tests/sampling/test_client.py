"""Retries, timeouts and the life of a server's processes, against small stand-ins that fail on cue."""

import itertools
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest

from lorafit.errors import RunError
from lorafit.sampling.vllm import client
from lorafit.sampling.vllm.client import Server, VllmProcess, command_line, concurrently
from tests.commands import wait_until_gone

# It ignores SIGTERM, and so does its child.
STUBBORN = "#!/bin/sh\ntrap '' TERM\nsleep 300 &\nenv | grep -c '^RANK='\necho started\nwait\n"


@pytest.fixture
def scripted(monkeypatch):
    """A server that takes its answers from a list: a status, "drop" or "hang"."""
    script, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answer = script.pop(0)
            if answer == "hang":
                over.wait()
            elif answer != "drop":
                self.send_response(answer)
                self.end_headers()
                self.wfile.write(f"you sent {self.headers['Authorization']}".encode())

    monkeypatch.setattr(client, "RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setenv("VLLM_API_KEY", "SECRET")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield Server(f"http://127.0.0.1:{http.server_port}", timeout=60), script
        over.set()
        http.shutdown()


@pytest.fixture
def sampling(monkeypatch):
    """A server whose completion lasts as long as there are `counts` of tokens for it to report, one at each poll."""
    counts, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            count = counts.pop(0) if counts else time.monotonic()
            self.answer(f'process_cpu_seconds_total {len(counts)}\nvllm:generation_tokens_total{{a="b"}} {count}')
            if not counts:
                finished.set()

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            finished.wait()
            self.answer('{"choices": []}')

    # The client's clock gains 5 s whenever it is read, so 20 polls outlast its timeout however busy the machine is.
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=itertools.count(step=5).__next__))
    monkeypatch.setattr(client, "POLLS", 6000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield Server(f"http://127.0.0.1:{http.server_port}", timeout=60), counts
        finished.set()
        http.shutdown()


def test_a_round_of_sampling_may_outlast_the_timeout(sampling):
    server, counts = sampling
    counts += range(20)
    assert server.complete({}) == {"choices": []}


def test_a_stall_may_not(sampling):
    server, counts = sampling
    counts += [7] * 20
    with pytest.raises(RunError, match=r"has stalled: for rollout\.timeout, 60 s"):
        server.complete({})


def test_sampling_is_tried_again(scripted):
    server, script = scripted
    script += [503, "drop", 429, 200]
    server.post("/v1/completions", repeatable=True)
    assert not script


@pytest.mark.parametrize(
    ("answers", "repeatable", "message"),
    [
        ([503] * 4, True, "with 503. you sent Bearer <key>"),
        (["drop"] * 4, True, "Server disconnected"),
        ([400], True, "with 400"),
        (["drop"], False, "Server disconnected"),
        ([503], False, "with 503"),
    ],
)
def test_retries_are_bounded_and_an_update_is_never_sent_twice(scripted, answers, repeatable, message):
    server, script = scripted
    script += [*answers, 200]
    with pytest.raises(RunError, match=message):
        server.post("/path", repeatable=repeatable)
    assert script == [200]


def test_a_request_that_timed_out_is_not_sent_again(scripted):
    server, script = scripted
    server.timeout = 1
    script += ["hang", 200]
    with pytest.raises(RunError, match=r"within rollout\.timeout, 1 s"):
        server.post("/path", repeatable=True)


def test_a_failure_does_not_wait_for_the_other_requests():
    never = threading.Event()
    with pytest.raises(ZeroDivisionError):
        concurrently(lambda number: never.wait() if number else 1 / number, [1, 0])
    never.set()


def test_options_become_vllms_flags():
    options = {"max_num_seqs": 8, "enforce_eager": True, "enable_prefix_caching": False, "seed": None}
    options |= {"hf_overrides": {"a": "b c"}, "cudagraph_capture_sizes": [1, 2], "quantization": "fp8"}
    assert command_line(options) == [
        *["--max-num-seqs", "8", "--enforce-eager", "--no-enable-prefix-caching", "--hf-overrides", '{"a": "b c"}'],
        *["--cudagraph-capture-sizes", "1", "2", "--quantization", "fp8"],
    ]


def program(folder, text):
    (folder / "vllm").write_text(text)
    (folder / "vllm").chmod(0o755)
    return str(folder / "vllm")


def test_a_server_that_dies_as_it_starts_shows_its_first_error(scripted, tmp_path):
    lines = ["WARNING may cause OSError: no", "(Core) ValueError: No room for the cache", "RuntimeError: see above"]
    executable = program(tmp_path, "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines) + "exit 1")
    (tmp_path / "vllm.log").write_text("KeyError: of an earlier start\n")
    with closing(VllmProcess(executable, tmp_path, {}, {}, tmp_path / "vllm.log")) as process:
        server = Server(scripted[0].url, timeout=60, process=process)  # which has no /health
        with pytest.raises(RunError, match=r"exited: ValueError: No room for the cache \(from its log, .*vllm.log"):
            server.wait_until_ready()
    assert "earlier start" in (tmp_path / "vllm.log").read_text()


def test_a_server_and_its_children_die_with_an_owner_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    log, executable = tmp_path / "vllm.log", program(tmp_path, STUBBORN)
    code = "import sys, pathlib; from lorafit.sampling.vllm.client import VllmProcess as P\n"
    code += "held = P(sys.argv[1], '', {}, {}, pathlib.Path(sys.argv[2])); input()"
    with psutil.Popen([sys.executable, "-c", code, executable, log], stdin=subprocess.PIPE) as owner:
        while not (log.exists() and "started" in log.read_text()):
            assert owner.poll() is None
            time.sleep(0.05)
        descendants = owner.children(recursive=True)
        owner.kill()
    assert len(descendants) == 3
    assert log.read_text().startswith("0\n")  # a rank's variables are not passed on
    wait_until_gone(descendants)
