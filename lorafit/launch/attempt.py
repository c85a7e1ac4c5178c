"""One start of this node's ranks, watched until all have finished or one has failed."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from lorafit.launch.assignment import Assignment
from lorafit.launch.channel import STOP, Done, ExitCodes, Hello, Joined, Logged
from lorafit.launch.failure import Failure, death_of, publish, published
from lorafit.launch.nodes import Nodes
from lorafit.launch.signals import Interrupted, StopSignals
from lorafit.launch.variables import rank_variables
from lorafit.runs.events import Event, Started
from lorafit.runs.files import writing

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
CAUSE_SECONDS = 3  # how long a rank's complaint of a lost peer waits for that peer's own error
EXIT_SECONDS = 30


class Attempt:
    def __init__(self, assignment: Assignment, nodes: Nodes, show: Callable[[Event], None], log_file: Path) -> None:
        self.assignment, self.nodes, self.show, self.log_file = assignment, nodes, show, log_file
        self.nproc = assignment.plan.layout.ranks // nodes.count
        self._lines: dict[Connection, Hello | None] = {}
        self._pids: list[int] = []  # of the ranks; each leads a process group
        self._accounted_for: set[Connection] = set()  # lines that may close: their ranks have said why
        self._done = 0
        self._is_training = False
        self._told_to_stop = False
        self._failure_file: Path | None = None
        self._failures: list[Failure] = []
        self._vanished: list[int] = []
        self._exit_codes: dict[int, int] = {}

    def run(self, signals: StopSignals) -> Failure | None:
        """Returns with none of the job's processes left. Raises Interrupted if they had to be cut short."""
        with tempfile.TemporaryDirectory(prefix="lorafit-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/line")
            listener.listen()
            agent = self._start_agent(listener.getsockname())
            try:
                self._watch(listener, agent, signals)
                if self._done == self.nproc:
                    with suppress(subprocess.TimeoutExpired):
                        agent.wait(EXIT_SECONDS)
                    return None
                failure = self._first_failure()
            finally:
                listener.close()
                self._end(agent)
        failure = failure or self._silent_failure(agent)
        self._tell_other_nodes(failure)
        return failure

    def _tell_other_nodes(self, failure: Failure) -> None:
        if self.nodes.count > 1 and self._failure_file:
            publish(failure, self._failure_file)

    def _start_agent(self, address: str) -> subprocess.Popen[bytes]:
        nodes = self.nodes
        arguments = map(str, (address, nodes.count, nodes.rank, nodes.host, nodes.port, self.nproc))
        with writing(self.log_file):
            self.log_file.parent.mkdir(parents=True, exist_ok=True)
            output = self.log_file.open("ab")
        with output:
            return subprocess.Popen(
                # -P: a user's random.py in the working folder must not replace the standard library's.
                [sys.executable, "-P", "-m", "lorafit.launch.agent", *arguments],
                env=rank_variables(self.assignment.plan, nodes),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is the launcher's alone
            )

    def _watch(self, listener: socket.socket, agent: subprocess.Popen[bytes], signals: StopSignals) -> None:
        deadline = float("inf")
        while self._done < self.nproc and not self._vanished and time.monotonic() < deadline:
            self._obey(signals)
            agent_is_gone = agent.poll() is not None
            ready = wait([listener, *self._lines], POLL_SECONDS)
            for line in ready:
                if isinstance(line, Connection):
                    self._read(line)
                else:
                    self._lines[Connection(listener.accept()[0].detach())] = None
            if self.nodes.count > 1 and (elsewhere := published(self._failure_file)):
                self._failures.insert(0, elsewhere)
            if any(failure.kind != "lost peer" for failure in self._failures):
                return
            if self._failures:
                deadline = min(deadline, time.monotonic() + CAUSE_SECONDS)
            elif agent_is_gone and not ready:
                return

    def _obey(self, signals: StopSignals) -> None:
        if signals.received is None:
            return
        if signals.insisted or not self._is_training:
            self._tell_other_nodes(Failure("run", [f"Node {self.nodes.rank} was told to stop at once."]))
            raise Interrupted
        if not self._told_to_stop:
            self._told_to_stop = True
            for line in self._lines:
                with suppress(OSError):  # a dead rank is noticed when its line is read
                    line.send(STOP)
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
            case Hello(pid, rank):
                self._lines[line] = message
                if rank is not None:
                    self._pids.append(pid)
                    with suppress(OSError):
                        line.send(self.assignment)
            case Joined(file):
                self._failure_file = file
            case Logged(level, text):
                log.log(level, "%s", text)
            case ExitCodes(codes):
                self._exit_codes = codes
            case Done():
                self._done += 1
                self._accounted_for.add(line)
            case Failure():
                self._failures.append(message)
                self._accounted_for.add(line)
            case _:
                self._is_training |= isinstance(message, Started)
                self.show(message)

    def _first_failure(self) -> Failure | None:
        """None if the cause is a process that died without a word."""
        causes = [failure for failure in self._failures if failure.kind != "lost peer"]
        return next(iter(causes or ([] if self._vanished else self._failures)), None)

    def _silent_failure(self, agent: subprocess.Popen[bytes]) -> Failure:
        if self._vanished:
            return death_of(self._vanished[0], self._exit_codes.get(self._vanished[0]))
        return Failure("run", [f"torchrun ended with status {agent.returncode} before its ranks had finished."])

    def _end(self, agent: subprocess.Popen[bytes]) -> None:
        for pid in self._pids:
            _kill_group(pid)
        if self._pids:  # torchrun now reaps them, which frees their GPUs, and says how each one ended
            with suppress(subprocess.TimeoutExpired):
                agent.wait(EXIT_SECONDS if len(self._pids) == self.nproc else 1)
        _kill_group(agent.pid)
        agent.wait()
        for line, hello in list(self._lines.items()):
            if hello and hello.rank is None and line.poll():
                self._read(line)
            line.close()


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
