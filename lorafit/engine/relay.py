"""Sampling requests go to the ranks that drive a sampler on connections of their own, so no command holds them up."""

import secrets
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from lorafit.engine.launch.commands import Pending, Ranks, Reply
from lorafit.engine.launch.failure import Failure
from lorafit.errors import InputError, RunError
from lorafit.sampling.protocol import Completion, LocalSampler, Request

TOKEN_BYTES = 32
CONNECT_SECONDS = 30
CAUSE_SECONDS = 60  # how long a closed connection waits for the launcher to say why its rank ended


class Relay:
    """The task's end of the relay.

    It listens only until the ranks have connected, and reads only from those that know its token.
    """

    def __init__(self, ranks: Ranks, stop_ids: list[int]) -> None:
        self._ranks, self._pending, self._sending = ranks, Pending(), threading.Lock()
        self._sockets: list[socket.socket] = []
        self.engines: list[tuple[Connection, int]] = []  # each one's line, and its number on that rank
        host = ranks.nodes.host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host if ranks.nodes.on_loopback else "", 0), family=family, backlog=4096) as server:
            token = secrets.token_bytes(TOKEN_BYTES)
            counts = ranks.submit("open_sampler", stop_ids, (host, server.getsockname()[1]), token).result()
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
    """A rank's end of the relay. It hands requests to the LocalSampler, and sends each answer when it is ready."""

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
        if not self._is_open:  # an error ended the block, and the command to rest overtook these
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
