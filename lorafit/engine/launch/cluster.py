"""This node's ranks, from their start until all have finished or one has failed."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from lorafit.engine.launch.assignment import Assignment
from lorafit.engine.launch.channel import STOP, Done, ExitCodes, Hello, Joined, Logged
from lorafit.engine.launch.commands import Command, Pending, Reply
from lorafit.engine.launch.failure import Failure, OutOfMemory, death_of, publish, published
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.signals import StopSignals
from lorafit.engine.launch.variables import rank_variables
from lorafit.errors import InputError, RunError
from lorafit.plan.advice import memory_advice
from lorafit.runs.events import Event, Started
from lorafit.runs.files import open_private, writing

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
CAUSE_SECONDS = 3  # how long a rank's complaint of a lost peer waits for that peer's own error
EXIT_SECONDS = 30


class Cluster:
    """Starts torchrun and returns at once; a thread watches the ranks. Only node 0's sends commands.

    `show` gets the events that node 0 announces, on every node. Whatever the ranks print goes to `log_file`.
    """

    def __init__(
        self,
        assignment: Assignment,
        nodes: Nodes,
        log_file: Path,
        show: Callable[[Event], None] = lambda event: None,
        signals: StopSignals | None = None,
    ) -> None:
        self.assignment, self.nodes, self.log_file = assignment, nodes, log_file
        self.nproc = assignment.plan.layout.ranks // nodes.count
        self.ended: Future[Exception | None] = Future()
        self._show, self._signals = show, signals or StopSignals()
        self._pending = Pending()
        self._outbox: SimpleQueue[tuple[Connection, Any] | None] = SimpleQueue()
        self._leader: Future[Connection] = Future()  # the line of rank 0, once all ranks have met
        self._lines: dict[Connection, Hello | None] = {}
        self._pids: list[int] = []  # of the ranks; each leads a process group
        self._accounted_for: set[Connection] = set()  # lines that may close: their ranks have said why
        self._done: list[Done] = []
        self._told_to_stop = False
        self._failure_file: Path | None = None
        self._failures: list[Failure] = []
        self._vanished: list[int] = []
        self._exit_codes: dict[int, int] = {}
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lorafit-"))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"{folder}/line")
            self._listener.listen(self.nproc + 1)
            self._agent = self._start_agent(self._listener.getsockname())
            self._resources = stack.pop_all()
        _CLUSTERS.add(self)
        threading.Thread(target=self._supervise, daemon=True).start()
        threading.Thread(target=self._send_all, daemon=True).start()

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Every rank calls the method, after the commands before it. The result is rank 0's."""
        if not self._leader.done():
            either: list[Future[Any]] = [self._leader, self.ended]
            futures.wait(either, return_when=futures.FIRST_COMPLETED)
        if self.ended.done():
            raise self.ended.result() or InputError("The engine is closed.")
        number, future = self._pending.add()
        self._send(self._leader.result(), pickle.dumps(Command(number, method, arguments), pickle.HIGHEST_PROTOCOL))
        return future

    def announce(self, event: Event) -> None:
        self._heard(event)
        if self.nodes.count > 1:
            self.submit("announce", event)

    def told_to_stop(self) -> bool:
        """Whether a signal has asked any process of the job to save and stop."""
        return self.submit("told_to_stop").result() or self._signals.received is not None

    def fail(self, failure: Failure) -> None:
        """End the ranks at once, for this reason. It does not wait."""
        self._failures.append(failure)

    def close(self, error: BaseException | None = None) -> None:
        """Returns with none of this node's processes left. The other nodes end with the `error` that the task had."""
        node, at_once = f"Node {self.nodes.rank}", not isinstance(error, Exception | None)
        failure = error and (
            Failure("run", [f"{node} was told to stop at once."]) if at_once else Failure.of(error, node)
        )
        try:
            # Ranks that have met may hold what they should put away, such as an adapter on a user's vLLM.
            if not (self.ended.done() or at_once) and (self._leader.done() or self.nodes.count > 1):
                with suppress(InputError, RunError):  # they have just failed, which `ended` will say
                    self.submit("finish", failure)
                futures.wait([self.ended], EXIT_SECONDS if error else None)
        finally:
            self.fail(failure or Failure("closed", []))
            futures.wait([self.ended])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        self.close(error)
        if error is None and (own := self.ended.result()):
            raise own

    def _send(self, line: Connection, message: Any) -> None:
        self._outbox.put((line, message))

    def _send_all(self) -> None:
        """Ctrl-C reaches only the main thread, so on this one it cannot cut a message in two."""
        for line, message in iter(self._outbox.get, None):
            with suppress(OSError, TypeError):  # a dead rank is noticed when its line is read, which closes it
                line.send(message)

    def _start_agent(self, address: str) -> subprocess.Popen[bytes]:
        nodes = self.nodes
        arguments = map(str, (address, nodes.count, nodes.rank, nodes.host, nodes.port, self.nproc))
        with writing(self.log_file):
            self.log_file.parent.mkdir(parents=True, exist_ok=True)
            output = open(self.log_file, "ab", opener=open_private)  # noqa: SIM115
        with output:
            return subprocess.Popen(
                # -P: a user's random.py in the working folder must not replace the standard library's.
                [sys.executable, "-P", "-m", "lorafit.engine.launch.agent", *arguments],
                env=rank_variables(self.assignment.plan, nodes),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is the launcher's alone
            )

    def _supervise(self) -> None:
        error: Exception | None
        try:
            error = self._as_error(self._run())
        except Exception as unexpected:  # it belongs to whoever waits for the ranks, not to this thread
            error = unexpected
        self._outbox.put(None)
        self.ended.set_result(error)  # first, so that whoever gets the error finds the engine closed
        self._pending.fail(error or InputError("The engine is closed."))

    def _run(self) -> Failure | None:
        try:
            self._watch()
            if len(self._done) == self.nproc:
                with suppress(subprocess.TimeoutExpired):
                    self._agent.wait(EXIT_SECONDS)
                return self._done[0].failure
            failure = self._first_failure()
        finally:
            self._resources.close()
            self._kill()
        failure = failure or self._silent_failure()
        if self.nodes.count > 1 and self._failure_file:
            publish(failure, self._failure_file)
        return failure

    def _as_error(self, failure: Failure | None) -> Exception | None:
        if failure is None or failure.kind == "closed":
            return None
        if failure.kind == "input":
            return InputError(*failure.problems)
        where = f"The ranks' own output is in {self.log_file}"
        if failure.kind == "memory":
            message = "\n".join([*failure.problems, memory_advice(self.assignment.plan), where])
            return OutOfMemory(message, was_training=failure.was_training or self._signals.can_save)
        return RunError("\n".join([*failure.problems, where]))

    def _watch(self) -> None:
        deadline = float("inf")
        while len(self._done) < self.nproc and not self._vanished and time.monotonic() < deadline:
            self._pass_on_signal()
            agent_is_gone = self._agent.poll() is not None
            ready = wait([self._listener, *self._lines], POLL_SECONDS)
            for line in ready:
                if isinstance(line, Connection):
                    self._read(line)
                else:
                    self._lines[Connection(self._listener.accept()[0].detach())] = None
            if self.nodes.count > 1 and (elsewhere := published(self._failure_file)):
                self._failures.insert(0, elsewhere)
            if any(failure.kind != "lost peer" for failure in self._failures):
                return
            if self._failures:
                deadline = min(deadline, time.monotonic() + CAUSE_SECONDS)
            elif agent_is_gone and not ready:
                return

    def _pass_on_signal(self) -> None:
        """The ranks carry it to node 0."""
        if self._signals.received and self._signals.can_save and not self._told_to_stop:
            self._told_to_stop = True
            for line in self._lines:
                self._send(line, STOP)
            log.info("Stopping after this step, with a checkpoint. Ctrl-C again stops at once.")

    def _read(self, line: Connection) -> None:
        try:
            message = line.recv()
        except (EOFError, OSError):
            hello = self._lines.pop(line)
            line.close()
            if hello and hello.rank is not None and line not in self._accounted_for:
                self._vanished.append(hello.rank)
        else:
            self._handle(message, line)

    def _handle(self, message: Any, line: Connection) -> None:
        match message:
            case Reply():
                self._pending.resolve(message)
            case Hello(pid, rank):
                self._lines[line] = message
                if rank is not None:
                    self._pids.append(pid)
                    self._send(line, self.assignment)
            case Joined(file):
                self._failure_file = file
                if (hello := self._lines[line]) and hello.rank == 0:
                    self._leader.set_result(line)
            case Logged(level, text):
                log.log(level, "%s", text)
            case ExitCodes(codes):
                self._exit_codes = codes
            case Done():
                self._done.append(message)
                self._accounted_for.add(line)
            case Failure():
                self._failures.append(message)
                self._accounted_for.add(line)
            case _:
                self._heard(message)

    def _heard(self, event: Event) -> None:
        self._signals.can_save |= isinstance(event, Started)
        self._show(event)

    def _first_failure(self) -> Failure | None:
        """None if the cause is a process that died without a word."""
        causes = [failure for failure in self._failures if failure.kind != "lost peer"]
        return next(iter(causes or ([] if self._vanished else self._failures)), None)

    def _silent_failure(self) -> Failure:
        if self._vanished:
            return death_of(self._vanished[0], self._exit_codes.get(self._vanished[0]))
        return Failure("run", [f"torchrun ended with status {self._agent.returncode} before its ranks had finished."])

    def _kill(self) -> None:
        for pid in self._pids:
            _kill_group(pid)
        if self._pids:  # torchrun now reaps them, which frees their GPUs, and says how each one ended
            with suppress(subprocess.TimeoutExpired):
                self._agent.wait(EXIT_SECONDS if len(self._pids) == self.nproc else 1)
        _kill_group(self._agent.pid)
        self._agent.wait()
        for line, hello in list(self._lines.items()):
            if hello and hello.rank is None and line.poll():
                self._read(line)
            line.close()


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _close_inherited_lines() -> None:
    """Otherwise a forked child that outlived a killed caller would keep the ranks alive."""
    for cluster in _CLUSTERS:
        cluster._listener.close()
        for line in cluster._lines:
            line.close()


_CLUSTERS: weakref.WeakSet[Cluster] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited_lines)
