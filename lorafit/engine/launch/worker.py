"""One rank, which obeys the launcher's commands until the last."""

import atexit
import gc
import logging
import os
import pickle
import pkgutil
import signal
import threading
import traceback
import uuid
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from lorafit.engine.launch.commands import (
    STOP,
    Assignment,
    Command,
    Done,
    Failure,
    Joined,
    Logged,
    Refused,
    Reply,
    StartRanks,
)
from lorafit.engine.launch.nodes import interface_to_peers, meeting
from lorafit.engine.launch.signals import stop_signals
from lorafit.errors import InputError
from lorafit.plan.plan import Plan
from lorafit.plan.requirements import ON_THE_CPU
from lorafit.processes import set_name
from lorafit.runs.events import Event
from lorafit.runs.folder import RunFolder

if TYPE_CHECKING:
    from lorafit.world import World

RENDEZVOUS = timedelta(minutes=30)


class StopFlag:
    """Notes the signals that stop a run. Slurm sends them to every process of a job, and not only to the launcher."""

    def __init__(self) -> None:
        self.is_set = False
        for number in stop_signals():
            signal.signal(number, self.set)

    def set(self, *_: Any) -> None:
        self.is_set = True


class ToLauncher(logging.Handler):
    def __init__(self, worker: "Worker") -> None:
        super().__init__()
        self.worker = worker

    def emit(self, record: logging.LogRecord) -> None:
        self.worker.send(Logged(record.levelno, record.getMessage()))


class Worker:
    world: "World"

    def __init__(self, launch: StartRanks, local_rank: int, nproc: int, line: Connection, stop: StopFlag) -> None:
        self._launch, self._local_rank, self._nproc, self._stop = launch, local_rank, nproc, stop
        self._line, self._sending = line, threading.Lock()
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        self._has_loaded = False

    def run(self) -> None:
        rank = self._launch.nodes.rank * self._nproc + self._local_rank
        set_name(f"lorafit:rank{rank}")
        atexit.register(gc.freeze)  # a last search for garbage would take a second
        threading.Thread(target=self._listen, daemon=True).start()
        if rank == 0:
            logging.getLogger("lorafit").setLevel(logging.INFO)
            logging.getLogger("lorafit").addHandler(ToLauncher(self))
        try:
            self._work(self._launch.assignment)
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # the error may be that the log's disk is full
                traceback.print_exc()
            self.send(replace(Failure.of(error, f"Rank {rank}"), after_loading=self._has_loaded))
            os._exit(1)  # an orderly exit could wait for ever on the other ranks

    def send(self, message: Any) -> None:
        with self._sending:
            self._line.send(message)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):  # the launcher has gone, so the supervisor is about to kill this rank
            while True:
                if (message := self._line.recv()) == STOP:
                    self._stop.set()
                else:
                    self._inbox.put(message)

    def _work(self, assignment: Assignment) -> None:
        import torch.distributed as dist

        _require_gpu(assignment.plan)
        self.world = self._join()
        self._agree(assignment)
        with closing(pkgutil.resolve_name(assignment.entry)(self.world)) as service:
            while (command := self._next_command()).method != "finish":
                self._obey(command, service)
        self.world.barrier()  # no rank leaves while another may still need it
        self.send(Done(*command.arguments))
        dist.destroy_process_group()

    def _join(self) -> "World":
        from torch.distributed import TCPStore

        from lorafit.world import World

        nodes = self._launch.nodes
        with meeting(nodes):
            store = TCPStore(nodes.host.strip("[]"), nodes.port, timeout=RENDEZVOUS)
            # Nodes that were given different --nproc must still meet, so that `_agree` can say so.
            store.set(f"lorafit/ranks of node {nodes.rank}", str(self._nproc))
            sizes = [int(store.get(f"lorafit/ranks of node {node}")) for node in range(nodes.count)]
            if not nodes.on_loopback:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_to_peers(nodes, store))
        rank, size = sum(sizes[: nodes.rank]) + self._local_rank, sum(sizes)
        place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": self._local_rank, "LOCAL_WORLD_SIZE": self._nproc}
        os.environ.update({name: str(value) for name, value in place.items()})  # as torchrun would set them
        return World.join(store, rank, size)

    def _agree(self, own: Assignment) -> None:
        """Each node planned for itself. All follow node 0, once it is clear that they were asked for the same run."""
        first, attempt = self.world.on_leader(lambda: (own, uuid.uuid4().hex[:8]))
        self.send(Joined(RunFolder(first.plan.settings.output_dir).logs / f"failure-{attempt}.json"))
        if different := own.differences(first):
            raise InputError(
                f"{', '.join(different)}: rank {self.world.rank} differs from node 0; give all nodes one command"
            )

    def _next_command(self) -> Command:
        """A command reaches rank 0 as bytes, so that rank 0 need not encode it again for the others."""
        return pickle.loads(self.world.on_leader(self._inbox.get))

    def _obey(self, command: Command, service: Any) -> None:
        own: dict[str, Any] = {"announce": self._announce, "told_to_stop": self._told_to_stop, "loaded": self._loaded}
        method = own.get(command.method) or getattr(service, command.method)
        try:
            reply = Reply(command.number, method(*command.arguments))
        except Refused as refusal:
            reply = Reply(command.number, error=refusal.error)
        if self.world.is_leader:
            self.send(reply)

    def _announce(self, event: Event) -> None:
        if self._local_rank == 0 and not self.world.is_leader:
            self.send(event)

    def _loaded(self) -> None:
        """From here on, no node starts again after a lack of memory. The barrier makes all of them agree on that."""
        self.world.barrier()
        self._has_loaded = True

    def _told_to_stop(self) -> bool:
        return self.world.any(self._stop.is_set)


def _require_gpu(plan: Plan) -> None:
    """If the driver shows a GPU that torch cannot use, the run must not fall back to the CPU."""
    import torch

    if plan.gpu and not plan.is_elsewhere and not torch.cuda.is_available():
        raise InputError(
            f"The driver shows a {plan.gpu.name}, but torch {torch.__version__} cannot use it. "
            f"`lorafit doctor` says more. {ON_THE_CPU}"
        )
