"""The relay that carries sampling requests to the ranks, and their answers back.

It has a connection of its own to each rank that drives a sampler, so no command holds a request up.
"""

import secrets
import socket
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from lorafit.engine.launch.commands import Failure, Pending, Reply
from lorafit.engine.launch.launcher import Cluster
from lorafit.errors import InputError, RunError
from lorafit.sampling.protocol import Answer, Completion, LocalSampler, Request

TOKEN_BYTES = 32
CONNECT_SECONDS = 30
CAUSE_SECONDS = 60  # how long a closed connection waits for the launcher to say why its rank ended


class Relay:
    """The task's end of the relay.

    It listens only until the ranks have connected, and reads only from those that know its token.
    """

    def __init__(self, ranks: Cluster) -> None:
        self._ranks, self._pending = ranks, Pending()
        self._outbox: SimpleQueue[tuple[Connection, Any] | None] = SimpleQueue()
        self._sockets: list[socket.socket] = []
        self.engines: list[tuple[Connection, int]] = []  # each engine's connection, and its number on that rank
        host = ranks.nodes.host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host if ranks.nodes.on_loopback else "", 0), family=family, backlog=4096) as server:
            token = secrets.token_bytes(TOKEN_BYTES)
            counts, self.merges = ranks.submit("open_sampler", (host, server.getsockname()[1]), token).result()
            lines = self._accept(server, token, sum(map(bool, counts)))
        for rank, line in sorted(lines.items()):
            self.engines += [(line, number) for number in range(counts[rank])]
            threading.Thread(target=self._read, args=[rank, line], daemon=True).start()
        threading.Thread(target=self._send_all, daemon=True).start()

    def submit(self, engine: int, version: str, requests: Sequence[Request]) -> list[Answer]:
        """A request whose version is retired before it ends is answered with the tokens that it has, as truncated."""
        numbers, answers = zip(*(self._pending.add() for _ in requests), strict=True)
        line, own_number = self.engines[engine]
        self._outbox.put((line, (own_number, version, numbers, requests)))
        return list(answers)

    def close(self, error: Exception) -> None:
        self._pending.fail(error)
        self._outbox.put(None)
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

    def _send_all(self) -> None:
        """A reader submits too. If it waited for a full line while the rank did, neither would read again."""
        for line, message in iter(self._outbox.get, None):
            with suppress(OSError):  # the reader notices a dead rank, and fails the futures
                line.send(message)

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
        self._sampler, self._rank, self._sending = sampler, rank, threading.Lock()
        self._open: set[str] = set()  # the versions that take requests
        self._running: dict[Answer, str] = {}  # each with its version
        self._admitting = threading.Lock()
        connection = socket.create_connection(address, CONNECT_SECONDS)
        connection.sendall(token)
        self._line = _line(connection)
        self._line.send(rank)
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def versions_in_use(self) -> set[str]:
        return self._open | {version for answer, version in self._running.copy().items() if not answer.done()}

    def open(self, version: str) -> None:
        with self._admitting:
            self._open.add(version)

    def retire_all_but(self, versions: Collection[str]) -> None:
        """The other versions take no more requests, and theirs that are under way are interrupted."""
        with self._admitting:
            self._open.intersection_update(versions)
            self._sampler.interrupt({answer for answer, its in self._running.copy().items() if its not in self._open})

    def drain(self) -> None:
        """Retire every version, and wait until nothing runs."""
        self.retire_all_but(())
        wait(self._running.copy())

    def _serve(self) -> None:
        with suppress(EOFError, OSError):  # the task has closed its end
            while True:
                message = self._line.recv()
                with self._admitting:
                    self._admit(*message)

    def _admit(self, engine: int, version: str, numbers: Sequence[int], requests: Sequence[Request]) -> None:
        if version not in self._open:  # the command that retired it overtook these requests
            for number, request in zip(numbers, requests, strict=True):
                self._send(Reply(number, [Completion([], [], True, version)] * request.count))
            return
        for number, answer in zip(numbers, self._sampler.submit(engine, version, requests), strict=True):
            self._running[answer] = version
            answer.add_done_callback(partial(self._answer, number))

    def _answer(self, number: int, answer: Answer) -> None:
        version = self._running.pop(answer)
        message: Reply | Failure
        try:
            message = Reply(number, _checked(answer.result(), version))
        except InputError as error:
            message = Reply(number, error=InputError(*error.problems))
        except RunError as error:
            message = Reply(number, error=RunError(str(error)))
        except Exception as error:
            message = Failure.of(error, f"Rank {self._rank}")
        self._send(message)

    def _send(self, message: Reply | Failure) -> None:
        with self._sending, suppress(OSError):
            self._line.send(message)


def _checked(completions: list[Completion], version: str) -> list[Completion]:
    if others := {completion.version for completion in completions} - {version}:
        raise RunError(
            f"The sampler answered with weights of version {min(others)!r}, not {version!r}. "
            "It has restarted, or another run is syncing to it."
        )
    return completions


def _line(connection: socket.socket) -> Connection:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(connection.detach())
