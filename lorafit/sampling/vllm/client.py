"""One vLLM server: its HTTP API and, if lorafit started it, its process, which cannot outlive this one."""

import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import httpx

from lorafit.config.engine import KEY_VARIABLE
from lorafit.errors import RunError
from lorafit.processes import Child
from lorafit.runs.files import open_log

# These give a rank its place in the job, which vLLM would take for its own.
RANK_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
ERROR_LINE = re.compile(r"^(?!.*\b(?:WARNING|INFO)\b).*?((?:\b\w*(?:Error|Exception)|: error): .*)", re.MULTILINE)
PLUGIN_FOLDER = Path(__file__).with_name("plugin")

CONNECT_SECONDS = 10
EXIT_SECONDS = 3  # a server that is dying drops its connections first
RETRY_PAUSES = (0.5, 2, 8)
BUSY = (429, 502, 503, 504)
IN_FLIGHT = 512  # requests to one server at once; each is an open file
GENERATE, ABORT = "/inference/v1/generate", "/inference/v1/abort_requests"
LOOPBACK = ("127.0.0.1", "::1", "localhost")
TOKEN_COUNTERS = re.compile(r"(?m)^vllm:(?:prompt|generation)_tokens_total\b.*")
POLLS = 4  # how often those counters are read within one timeout


class VllmProcess:
    def __init__(self, executable: str, model: Path, options: dict[str, Any], variables: dict[str, str], log: Path):
        self.log = log
        command = [executable, "serve", str(model), *command_line(options)]
        environment = {name: value for name, value in os.environ.items() if not RANK_VARIABLES.fullmatch(name)}
        for name, folder in {"PATH": Path(executable).parent, "PYTHONPATH": PLUGIN_FOLDER}.items():
            environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
        environment["PYTHONSAFEPATH"] = "1"  # or its children would import a random.py of the working folder
        with open_log(log) as output:  # it may quote prompts
            self._log_start = output.tell()  # an earlier start of this run wrote what is before
            self.child = Child.run(command, output, environment | variables)

    def exits_within(self, seconds: float) -> bool:
        return self.child.exit_code(seconds) is not None

    def first_error(self) -> str:
        text, code = self.log.read_bytes()[self._log_start :].decode(errors="replace"), self.child.exit_code()
        if found := ERROR_LINE.search(text):
            line = found[1].removeprefix(": ")
        else:
            line = text.strip().rpartition("\n")[2] if code is None else f"Exit status {code}"
        return f"{line[:1000]} (from its log, {self.log})"

    def close(self) -> None:
        self.child.end()


def command_line(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
    return words


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        return listener.getsockname()[1]


class ServerRefusal(RunError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Progress:
    """Tracks when a server last finished a request or counted a token. Its waiting requests share one poll."""

    def __init__(self, read_counters: Callable[[], list[str]], interval: float) -> None:
        self._read_counters, self._interval, self._lock = read_counters, interval, threading.Lock()
        self._counters: list[str] = []
        self._seen = self._polled = float("-inf")

    def note(self) -> None:
        self._seen = time.monotonic()

    def last(self) -> float:
        with self._lock:
            if time.monotonic() - self._polled >= self._interval:
                if (counters := self._read_counters()) and counters != self._counters:
                    self._counters = counters
                    self.note()
                self._polled = time.monotonic()
        return self._seen


class Server:
    def __init__(self, url: str, timeout: float, process: VllmProcess | None = None) -> None:
        """`url` is http://HOST:PORT, or unix:PATH."""
        self.url, self.timeout, self.process = url, timeout, process
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        socket = url.removeprefix("unix:") if url.startswith("unix:") else None
        # No connection is kept: the server closes idle ones, and a call that meets one cannot safely be repeated.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(
            base_url="http://localhost" if socket else url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            limits=limits,
            transport=httpx.HTTPTransport(uds=socket, limits=limits) if socket else None,
            trust_env=not (process or socket) and httpx.URL(url).host not in LOOPBACK,  # no proxy reaches this machine
        )
        self._progress = _Progress(self._token_counters, timeout / POLLS)

    def get(self, path: str, **query: Any) -> Any:
        return self._request("GET", path, None, query, True, self.timeout).json()

    def post(self, path: str, body: dict[str, Any] | None = None, repeatable: bool = False, **query: Any) -> Any:
        """A call that is not `repeatable` is tried again only if it never reached the server."""
        response = self._request("POST", path, body, query, repeatable, self.timeout)
        return response.json() if response.headers.get("content-type") == "application/json" else None

    def complete(self, body: dict[str, Any], path: str = "/v1/completions") -> Any:
        """Send a completion request. It may queue and run for any time, as long as the server does not stall."""
        sent = time.monotonic()
        response = in_background(lambda: self._request("POST", path, body, {}, True, None))
        while not wait([response], self.timeout / POLLS).done:
            if time.monotonic() - max(self._progress.last(), sent) > self.timeout:
                raise RunError(
                    f"vLLM at {self.url} has stalled: for rollout.timeout, {self.timeout:g} s, it has finished no "
                    f"request and its /metrics have counted no new token.{self._own_log()}"
                )
        self._progress.note()
        return response.result().json()

    def abort(self, request_ids: Sequence[str]) -> None:
        """Have these requests to `GENERATE` answer with the tokens that they have. Unknown ones are ignored."""
        self.post(ABORT, {"request_ids": [f"generate-tokens-{each}" for each in request_ids]}, repeatable=True)

    @cached_property
    def has_token_routes(self) -> bool:
        """Whether it takes `GENERATE` and `abort`, as with --enable-scale-out or VLLM_SERVER_DEV_MODE=1."""
        try:
            self.abort(["none"])
        except ServerRefusal as error:
            if error.status not in (403, 404):
                raise
            return False
        return True

    @cached_property
    def has_processed_logprobs(self) -> bool:
        """Whether its log-probs are of the distribution that it draws from, and not of the raw logits."""
        if self.process:  # lorafit starts its own servers that way
            return True
        # With one token to choose from, the processed log-prob is 0.
        body = {"prompt": [1, 2, 3], "max_tokens": 1, "top_k": 1, "temperature": 1.0, "logprobs": 0}
        [choice] = self.post("/v1/completions", body, repeatable=True)["choices"]
        return choice["logprobs"]["token_logprobs"][0] >= -1e-6

    def wait_until_ready(self) -> None:
        """Wait for a server that lorafit has started."""
        deadline = time.monotonic() + self.timeout
        while not self._is_healthy():
            self._require_alive(patience=0.5)
            if time.monotonic() > deadline:
                raise RunError(f"vLLM did not start within rollout.timeout, {self.timeout:g} s.{self._own_log()}")

    def close(self) -> None:
        self._http.close()

    def _is_healthy(self) -> bool:
        try:
            return self._http.get("/health", timeout=CONNECT_SECONDS).is_success
        except httpx.TransportError:
            return False

    def _token_counters(self) -> list[str]:
        """Returns nothing if the server does not answer, which does not count as progress."""
        try:
            return TOKEN_COUNTERS.findall(self._http.get("/metrics", timeout=min(CONNECT_SECONDS, self.timeout)).text)
        except httpx.TransportError:
            return []

    def _request(
        self, method: str, path: str, body: Any, query: dict[str, Any], repeatable: bool, seconds: float | None
    ) -> httpx.Response:
        pauses = list(RETRY_PAUSES)
        timeout = httpx.Timeout(self.timeout, connect=min(CONNECT_SECONDS, self.timeout), read=seconds)
        while True:
            try:
                response = self._http.request(method, path, json=body, params=query, timeout=timeout)
            except httpx.ReadTimeout:
                late = f"vLLM at {self.url} did not answer {path} within rollout.timeout, {self.timeout:g} s."
                raise RunError(late + self._own_log()) from None
            except httpx.TransportError as error:
                self._require_alive(patience=EXIT_SECONDS)
                if not (pauses and (repeatable or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout))):
                    raise RunError(self._message(f"failed on {path}: {type(error).__name__}: {error}")) from None
            else:
                if response.is_success:
                    return response
                if not (pauses and repeatable and response.status_code in BUSY):
                    raise self._refusal(path, response)
            time.sleep(pauses.pop(0))

    def _refusal(self, path: str, response: httpx.Response) -> ServerRefusal:
        status = response.status_code
        reason = f"Set {KEY_VARIABLE} to its key." if status == 401 else response.text
        return ServerRefusal(self._message(f"answered {path} with {status}. {reason}"), status)

    def _message(self, what: str) -> str:
        what = what.replace(self._key, "<key>") if self._key else what
        return f"vLLM at {self.url} {what[:1000]}{self._own_log()}"

    def _require_alive(self, patience: float) -> None:
        if self.process and self.process.exits_within(patience):
            raise RunError(f"vLLM has exited: {self.process.first_error()}")

    def _own_log(self) -> str:
        return f"\n{self.process.first_error()}" if self.process else ""


def in_background[R](work: Callable[[], R]) -> Future[R]:
    """Uses a daemon thread, since an executor's would hold up the exit while a stalled server keeps silent."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def concurrently[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Returns the results in order, or raises the first failure at once. No thread of it holds up an exit."""
    with ThreadPool(min(len(items), IN_FLIGHT) or 1) as threads:
        results = dict(threads.imap_unordered(lambda index: (index, work(items[index])), range(len(items))))
    return [results[index] for index in range(len(items))]


def post_all(servers: Sequence[Server], path: str, body: dict[str, Any] | None = None, **query: Any) -> list[Any]:
    return concurrently(lambda server: server.post(path, body, **query), servers)
