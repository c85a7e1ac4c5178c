"""Starts this node's ranks, and watches them until all have finished or one has failed.

A Cluster is one start of the ranks. The Launcher makes a second one if loading runs out of memory.
"""

import logging
import os
import pickle
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from lorafit.config.engine import about_teacher
from lorafit.engine.launch.commands import (
    RANK,
    STOP,
    Assignment,
    Command,
    Done,
    Exited,
    Failure,
    Joined,
    Logged,
    OutOfMemory,
    Pending,
    Reply,
    StartRanks,
    death_of,
    publish,
    published,
)
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.signals import StopSignals
from lorafit.errors import InputError, RunError
from lorafit.models.files import model_folder
from lorafit.plan.gpus import find_gpus
from lorafit.plan.layout import layout_overrides
from lorafit.plan.plan import Plan
from lorafit.plan.report import memory_advice
from lorafit.plan.search import leaner_plan
from lorafit.processes import Child, exit_in_words
from lorafit.runs.events import Event, Started
from lorafit.runs.files import open_log, writing

log = logging.getLogger(__name__)

AGENT = "lorafit.engine.launch.agent"
POLL_SECONDS = 0.1
CAUSE_SECONDS = 3  # how long a rank's complaint of a lost peer waits for that peer's own error
EXIT_SECONDS = 30
ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
EXPANDABLE = re.compile(r"(expandable_segments\s*:\s*)True")


class Cluster:
    """Starts this node's ranks and returns at once, while a thread watches them. Only node 0 sends commands.

    `show` gets the events that node 0 announces, on every node. Whatever the ranks print goes to `log_file`.
    """

    def __init__(
        self,
        assignment: Assignment,
        nodes: Nodes,
        log_file: Path,
        show: Callable[[Event], None] = lambda event: None,
        signals: StopSignals | None = None,
        variables: Mapping[str, str] | None = None,  # these win over the environment
    ) -> None:
        self.assignment, self.nodes, self.log_file = assignment, nodes, log_file
        self.nproc = assignment.plan.layout.ranks // nodes.count
        self.ended: Future[Exception | None] = Future()
        self._show, self._signals = show, signals or StopSignals()
        self._pending = Pending()
        self._outbox: SimpleQueue[tuple[Connection, Any] | None] = SimpleQueue()
        self._have_met: Future[None] = Future()  # only node 0 learns it
        self._accounted_for: set[Connection] = set()  # the lines of ranks that have said why they will exit
        self._done: list[Done] = []
        self._told_to_stop = False
        self._failure_file: Path | None = None
        self._failures: list[Failure] = []
        self._start_agent(rank_variables(assignment.plan, nodes) | dict(variables or {}))
        threading.Thread(target=self._supervise, daemon=True).start()
        threading.Thread(target=self._send_all, daemon=True).start()

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Every rank calls the method, after the commands before it. The result is rank 0's."""
        if not self._have_met.done():
            either: list[Future[Any]] = [self._have_met, self.ended]
            futures.wait(either, return_when=futures.FIRST_COMPLETED)
        if self.ended.done():
            raise self.ended.result() or InputError("The engine is closed.")
        number, future = self._pending.add()
        self._send(self._rank_lines[0], pickle.dumps(Command(number, method, arguments), pickle.HIGHEST_PROTOCOL))
        return future

    def announce(self, event: Event) -> None:
        self._heard(event)
        if self.nodes.count > 1:
            self.submit("announce", event)

    def told_to_stop(self) -> bool:
        """Returns whether a signal has asked any process of the job to save and stop."""
        return self.submit("told_to_stop").result() or self._signals.received is not None

    def fail(self, failure: Failure) -> None:
        """End the ranks at once, for this reason. It does not wait."""
        self._failures.append(failure)

    def close(self, error: BaseException | None = None) -> None:
        """Returns once this node's processes have gone. The other nodes end with the task's `error`."""
        node, at_once = f"Node {self.nodes.rank}", not isinstance(error, Exception | None)
        failure = error and (
            Failure("run", [f"{node} was told to stop at once."]) if at_once else Failure.of(error, node)
        )
        try:
            # Ranks that have met may have something to clean up, such as an adapter on a user's vLLM.
            if not (self.ended.done() or at_once) and (self._have_met.done() or self.nodes.count > 1):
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
            with suppress(OSError, TypeError):  # the line has closed, and the agent will say why
                line.send(message)

    def _start_agent(self, variables: Mapping[str, str]) -> None:
        with ExitStack() as stack:
            with writing(self.log_file):
                output = stack.enter_context(open_log(self.log_file))
            ours, theirs = zip(*(Pipe() for _ in range(1 + self.nproc)), strict=True)
            for line in theirs:
                stack.enter_context(line)
            self._agent = Child.start(AGENT, theirs, output, variables)
        self._agent_line, *self._rank_lines = ours
        self._send(self._agent_line, StartRanks(self.assignment, self.nodes, has_gpus=bool(find_gpus())))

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
                self._agent.exit_code(EXIT_SECONDS)
                return self._done[0].failure
            # A lost peer is only a symptom, so it is reported if nothing else is.
            failure = min(self._failures, key=lambda each: each.kind == "lost peer", default=None)
        finally:
            code = self._agent.end(EXIT_SECONDS)  # the ranks' GPUs are then free
            for line in (self._agent_line, *self._rank_lines):
                line.close()
        failure = failure or Failure("run", [f"The ranks' parent process ended early ({exit_in_words(code or 0)})."])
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
            return OutOfMemory(message, after_loading=failure.after_loading)
        return RunError("\n".join([*failure.problems, where]))

    def _watch(self) -> None:
        deadline = float("inf")
        while len(self._done) < self.nproc and not self._agent_line.closed and time.monotonic() < deadline:
            self._pass_on_signal()
            lines = [line for line in (*self._rank_lines, self._agent_line) if not line.closed]
            wait(lines, POLL_SECONDS)
            for line in lines:
                self._read(line)
            if self.nodes.count > 1 and (elsewhere := published(self._failure_file)):
                self._failures.insert(0, elsewhere)
            if any(failure.kind != "lost peer" for failure in self._failures):
                return
            if self._failures:
                deadline = min(deadline, time.monotonic() + CAUSE_SECONDS)

    def _pass_on_signal(self) -> None:
        """The ranks carry the signal to node 0, whose task asks them after each step."""
        if self._signals.received and self._signals.can_save and not self._told_to_stop:
            self._told_to_stop = True
            for line in self._rank_lines:
                self._send(line, STOP)
            log.info("Stopping after this step, to save what has been trained. Ctrl-C again stops at once.")

    def _read(self, line: Connection) -> None:
        """Handle every message that waits on the line."""
        while not line.closed and line.poll():
            try:
                message = line.recv()
            except (EOFError, OSError):
                line.close()
            else:
                self._handle(message, line)

    def _handle(self, message: Any, line: Connection) -> None:
        match message:
            case Reply():
                self._pending.resolve(message)
            case Joined(file):
                self._failure_file = file
                if self.nodes.rank == 0 and line is self._rank_lines[0]:
                    self._have_met.set_result(None)
            case Logged(level, text):
                log.log(level, "%s", text)
            case Exited(local_rank, code):
                self._read(its_line := self._rank_lines[local_rank])  # its last words may still be waiting
                if its_line not in self._accounted_for:
                    self._failures.append(death_of(self.nodes.rank * self.nproc + local_rank, code))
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


def rank_variables(plan: Plan, nodes: Nodes) -> dict[str, str]:
    """Returns the ranks' environment. The user's variables win over our defaults, unless they would break the run."""
    variables = _default_variables(plan, nodes) | os.environ
    if plan.samples_beside and not plan.settings.rollout.servers and plan.sampler == "vllm":
        for name in ALLOCATOR:
            if EXPANDABLE.search(variables.get(name, "")):
                variables[name] = EXPANDABLE.sub(r"\1False", variables[name])
                log.warning("%s: expandable_segments is turned off, as vLLM's sleep and CUDA IPC fail with it", name)
    return variables


def _default_variables(plan: Plan, nodes: Nodes) -> dict[str, str]:
    variables = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if (nproc := plan.layout.ranks // nodes.count) > 1:
        variables["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // nproc, 1))
    if not plan.settings.samples and os.environ.keys().isdisjoint(ALLOCATOR):
        variables[ALLOCATOR[0]] = "expandable_segments:True"  # packs of varying size fragment memory
    if nodes.on_loopback:
        variables["GLOO_SOCKET_IFNAME"] = "lo"
        if not plan.settings.rollout.servers:
            variables["NCCL_SOCKET_IFNAME"] = "lo"
    return variables


@dataclass
class Launcher:
    """Says where an engine's ranks run and how they report. Node 0 gives it to an Engine; others call `host`."""

    log_file: Path  # whatever this node's ranks print goes here
    nodes: Nodes = field(default_factory=Nodes)
    show: Callable[[Event], None] = lambda event: None  # it gets the events that node 0 announces
    request: Mapping[str, Any] = field(default_factory=dict)  # see Assignment, for this and `entry`
    entry: str = RANK
    signals: StopSignals = field(default_factory=StopSignals)
    plan: Plan = field(init=False)  # a restart replaces this and `ranks`
    ranks: Cluster = field(init=False)

    def start(self, plan: Plan) -> None:
        """Download the weights here, where the user sees the progress. Then start the ranks, without waiting."""
        model_folder(plan.settings.model.path, plan.settings.model.revision)
        if plan.teacher:
            with about_teacher():
                model_folder(plan.teacher.settings.model.path, plan.teacher.settings.model.revision)
        if (nodes := self.nodes).count > 1:
            log.info("Node %d of %d, meeting the others at %s:%d.", nodes.rank, nodes.count, nodes.host, nodes.port)
        assignment = Assignment(plan, self.request, self.entry)
        self.plan, self.ranks = plan, Cluster(assignment, nodes, self.log_file, self.show, self.signals)

    def load(self, commands: Callable[[], None]) -> None:
        """Call `commands`, which load the model. If the ranks run out of memory, call it again on new ranks."""

        def attempt() -> None:
            commands()
            self.ranks.submit("loaded").result()

        self._restarting_once(attempt)

    def host(self, plan: Plan) -> None:
        """On any node but the first, run ranks until node 0 is done with them."""

        def attempt() -> None:
            with self.ranks:
                self.ranks.ended.result()

        self.start(plan)
        self._restarting_once(attempt)

    def announce(self, event: Event) -> None:
        """Show the event on every node."""
        self.ranks.announce(event)

    def told_to_stop(self) -> bool:
        """Whether a signal has asked any process of the job to save and stop."""
        return self.ranks.told_to_stop()

    def close(self, error: BaseException | None) -> Exception | None:
        """End the ranks, and return their own error if they had one. The other nodes end with the caller's `error`."""
        self.ranks.close(error)
        return self.ranks.ended.result()

    def _restarting_once(self, attempt: Callable[[], None]) -> None:
        try:
            return attempt()
        except OutOfMemory as error:
            if error.after_loading or not (leaner := leaner_plan(self.plan)):
                raise
        changes = ", ".join([*layout_overrides(self.plan.layout, leaner.layout), leaner.choices()])
        log.warning("Out of memory with %s. Starting again with %s.", self.plan.choices(), changes)
        # Node 0 may not have closed the old port yet, and no node must join that attempt again.
        self.nodes = replace(self.nodes, port=self.nodes.port and self.nodes.port + 1)
        self.start(leaner)
        return attempt()
