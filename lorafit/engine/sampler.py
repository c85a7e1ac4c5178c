"""The Sampler that a task samples with, and the relay that carries its requests to the ranks.

The relay has a connection of its own to each rank that drives a sampler, so no command holds a request up.
"""

import secrets
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import check_vocabulary, token_ids
from lorafit.engine.arguments import check_count, check_number
from lorafit.engine.launch.commands import Failure, Pending, Reply
from lorafit.engine.launch.launcher import Cluster
from lorafit.errors import InputError, RunError
from lorafit.sampling.protocol import Completion, LocalSampler, Request

TOKEN_BYTES = 32
CONNECT_SECONDS = 30
CAUSE_SECONDS = 60  # how long a closed connection waits for the launcher to say why its rank ended


class Relay:
    """The task's end of the relay.

    It listens only until the ranks have connected, and reads only from those that know its token.
    """

    def __init__(self, ranks: Cluster) -> None:
        self._ranks, self._pending, self._sending = ranks, Pending(), threading.Lock()
        self._sockets: list[socket.socket] = []
        self.engines: list[tuple[Connection, int]] = []  # each engine's connection, and its number on that rank
        host = ranks.nodes.host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host if ranks.nodes.on_loopback else "", 0), family=family, backlog=4096) as server:
            token = secrets.token_bytes(TOKEN_BYTES)
            counts = ranks.submit("open_sampler", (host, server.getsockname()[1]), token).result()
            lines = self._accept(server, token, sum(map(bool, counts)))
        for rank, line in sorted(lines.items()):
            self.engines += [(line, number) for number in range(counts[rank])]
            threading.Thread(target=self._read, args=[rank, line], daemon=True).start()
        ranks.ended.add_done_callback(lambda ended: self.close(ended.result()))

    def submit(self, engine: int, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        numbers, futures = zip(*(self._pending.add() for _ in requests), strict=True)
        line, own_number = self.engines[engine]
        with self._sending, suppress(OSError):  # the reader notices a dead rank, and fails the futures
            line.send((own_number, numbers, requests))
        return list(futures)

    def close(self, error: Exception | None = None) -> None:
        self._pending.fail(error or InputError("The engine is closed."))
        while self._sockets:
            with self._sockets.pop() as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, server: socket.socket, token: bytes, count: int) -> dict[int, Connection]:
        lines: dict[int, Connection] = {}
        while len(lines) < count:  # they have all connected already, and wait in the backlog
            connection, _ = server.accept()
            connection.settimeout(CONNECT_SECONDS)
            with connection, suppress(OSError):
                if secrets.compare_digest(connection.recv(TOKEN_BYTES, socket.MSG_WAITALL), token):
                    self._sockets.append(connection.dup())
                    line = _line(connection)
                    lines[line.recv()] = line
        return lines

    def _read(self, rank: int, line: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = line.recv()
                (self._ranks.fail if isinstance(message, Failure) else self._pending.resolve)(message)
        if not self._pending.error and not wait([self._ranks.ended], CAUSE_SECONDS).done:
            self._ranks.fail(Failure("run", [f"The connection to the sampler of rank {rank} was lost."]))


class RelayServer:
    """A rank's end of the relay. It passes requests to the LocalSampler, and sends each answer when it is ready."""

    def __init__(self, sampler: LocalSampler, rank: int, address: tuple[str, int], token: bytes) -> None:
        self._version = ""  # names the weights that the answers must come from
        self._is_open, self._admitting = False, threading.Lock()
        self._sampler, self._rank, self._sending = sampler, rank, threading.Lock()
        self._running: set[Future[Any]] = set()
        connection = socket.create_connection(address, CONNECT_SECONDS)
        connection.sendall(token)
        self._line = _line(connection)
        self._line.send(rank)
        threading.Thread(target=self._serve, daemon=True).start()

    def open(self, version: str) -> None:
        self._version, self._is_open = version, True

    def drain(self) -> None:
        """Take no more requests, and wait for those under way."""
        with self._admitting:
            self._is_open = False
        wait(self._running.copy())

    def _serve(self) -> None:
        with suppress(EOFError, OSError):  # the task has closed its end
            while True:
                message = self._line.recv()
                with self._admitting:
                    self._admit(*message)

    def _admit(self, engine: int, numbers: Sequence[int], requests: Sequence[Request]) -> None:
        if not self._is_open:  # an error ended the block, and the `sleep` command overtook these requests
            for number in numbers:
                self._send(Reply(number, error=RunError("The `serving()` block ended before this request began.")))
            return
        for number, future in zip(numbers, self._sampler.submit(engine, requests), strict=True):
            self._running.add(future)
            future.add_done_callback(partial(self._answer, number))

    def _answer(self, number: int, future: Future[list[Completion]]) -> None:
        self._running.discard(future)
        message: Reply | Failure
        try:
            message = Reply(number, self._checked(future.result()))
        except RunError as error:
            message = Reply(number, error=RunError(str(error)))
        except Exception as error:
            message = Failure.of(error, f"Rank {self._rank}")
        self._send(message)

    def _send(self, message: Reply | Failure) -> None:
        with self._sending, suppress(OSError):
            self._line.send(message)

    def _checked(self, completions: list[Completion]) -> list[Completion]:
        if others := {completion.version for completion in completions} - {self._version}:
            raise RunError(
                f"The sampler answered with weights of version {min(others)!r}, not {self._version!r}. "
                "It has restarted, or another run is syncing to it."
            )
        return completions


def _line(connection: socket.socket) -> Connection:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(connection.detach())


class Sampler:
    """Serves an adapter as it was when `adapter.serving()` was entered. Any thread may submit to it."""

    def __init__(self, relay: Relay, version: str, max_length: int, vocabulary: int, renderer: Renderer) -> None:
        self.version = version
        self.engines = len(relay.engines)  # copies of the model; the nth request goes to engine n % engines
        self._submitted = 0
        self._running: set[Future[list[Completion]]] = set()
        self.is_open = True
        self._relay, self._max_length, self._vocabulary = relay, max_length, vocabulary
        self._renderer, self._lock = renderer, threading.Lock()

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Returns at once. Requests that are under way together share the sampler's batches."""
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        """Submits several requests. They arrive together, so how they are batched does not depend on timing."""
        requests = [self._checked(request) for request in requests]
        with self._lock:
            if not self.is_open:
                raise InputError("The sampler serves only inside its `with adapter.serving()` block.")
            by_engine = [
                self._relay.submit((self._submitted + first) % self.engines, requests[first :: self.engines])
                for first in range(min(self.engines, len(requests)))
            ]
            futures = [by_engine[n % self.engines][n // self.engines] for n in range(len(requests))]
            self._submitted += len(futures)
            self._running.update(futures)
        for future in futures:
            future.add_done_callback(self._running.discard)
        return futures

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Returns each request's completions, once all are ready. The first failure is raised at once."""
        futures = self.submit_all(requests)
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]

    def finish(self) -> None:
        """Take no more requests, and wait for those under way."""
        with self._lock:
            self.is_open = False
        wait(self._running.copy())

    def _checked(self, request: Request) -> Request:
        if not isinstance(request, Request):
            raise InputError(f"request: give a lorafit.Request, not a {type(request).__name__}")
        tokens = token_ids(request.tokens, "prompt")
        check_vocabulary(tokens, self._vocabulary, "prompt")
        count, limit = check_count("n", request.count), check_count("max_tokens", request.max_tokens)
        if len(tokens) + limit > self._max_length:
            raise InputError(
                f"max_tokens: {limit} after a prompt of {len(tokens)} is over the engine's max_length, "
                f"{self._max_length}"
            )
        stop = tuple(request.stop) if isinstance(request.stop, list | tuple | set) else (request.stop,)
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError("stop: give strings, none of them empty")
        if stop and self._renderer.tokenizer is None:
            raise InputError("stop: the model has no tokenizer, so its completions have no text to search")
        if (top_p := check_number("top_p", request.top_p)) > 1:
            raise InputError(f"top_p: give a number above 0 and at most 1, not {request.top_p!r}")
        stop_ids = self._renderer.prompting.stop_ids if request.stop_ids is None else request.stop_ids
        return Request(
            tokens.tolist(),
            count,
            limit,
            check_count("seed", request.seed, least=0),
            check_number("temperature", request.temperature, or_zero=True),
            stop,
            top_p,
            min(check_count("top_k", request.top_k, least=0), self._vocabulary),
            [check_count("stop_ids", token, least=0) for token in stop_ids],
        )
