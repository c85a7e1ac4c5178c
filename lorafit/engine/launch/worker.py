"""One rank, which obeys commands until the last: `python -m lorafit.engine.launch.worker CHANNEL`.

torch is imported only once the line to the launcher is open, so that a rank cannot be orphaned while it imports.
"""

import faulthandler
import logging
import os
import pickle
import pkgutil
import sys
import traceback
import uuid
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lorafit.engine.launch.assignment import Assignment
from lorafit.engine.launch.channel import Channel, Done, Joined, Logged
from lorafit.engine.launch.collector import skip_collection_at_exit
from lorafit.engine.launch.commands import Command, Refused, Reply
from lorafit.engine.launch.failure import Failure
from lorafit.errors import InputError
from lorafit.plan.plan import Plan
from lorafit.plan.requirements import ON_THE_CPU
from lorafit.runs.events import Event, Started
from lorafit.runs.folder import RunFolder

if TYPE_CHECKING:
    from lorafit.world import World


class ToLauncher(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self.channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self.channel.send(Logged(record.levelno, record.getMessage()))


class Worker:
    world: "World"

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.is_training = False

    def work(self) -> None:
        assignment: Assignment = self.channel.inbox.get()
        import torch.distributed as dist

        from lorafit.world import World

        _require_gpu(assignment.plan)
        self.world = World.join()
        self._agree(assignment)
        with closing(pkgutil.resolve_name(assignment.entry)(self.world)) as service:
            while (command := self._next_command()).method != "finish":
                self._obey(command, service)
        self.world.barrier()  # no rank leaves while another may still need it
        self.channel.send(Done(*command.arguments))
        dist.destroy_process_group()

    def _agree(self, own: Assignment) -> None:
        """Each node planned for itself. All follow node 0, once it is clear that they were asked for the same run."""
        first, attempt = self.world.on_leader(lambda: (own, uuid.uuid4().hex[:8]))
        self.channel.send(Joined(RunFolder(first.plan.config.output_dir).logs / f"failure-{attempt}.json"))
        if different := own.differences(first):
            raise InputError(
                f"{', '.join(different)}: rank {self.world.rank} differs from node 0; give all nodes one command"
            )

    def _next_command(self) -> Command:
        """It reaches rank 0 as bytes, which that passes on without encoding them again."""
        return pickle.loads(self.world.on_leader(self.channel.inbox.get))

    def _obey(self, command: Command, service: Any) -> None:
        own: dict[str, Any] = {"announce": self._announce, "told_to_stop": self._told_to_stop}
        method = own.get(command.method) or getattr(service, command.method)
        try:
            reply = Reply(command.number, method(*command.arguments))
        except Refused as refusal:
            reply = Reply(command.number, error=refusal.error)
        if self.world.is_leader:
            self.channel.send(reply)

    def _announce(self, event: Event) -> None:
        self.is_training |= isinstance(event, Started)
        if os.environ["LOCAL_RANK"] == "0" and not self.world.is_leader:
            self.channel.send(event)

    def _told_to_stop(self) -> bool:
        return self.world.any(self.channel.told_to_stop)


def _require_gpu(plan: Plan) -> None:
    """The plan asked the driver, and knows the usual reasons why torch disagrees. Any other must not mean the CPU."""
    import torch

    if plan.gpu and not plan.is_elsewhere and not torch.cuda.is_available():
        raise InputError(
            f"The driver shows a {plan.gpu.name}, but torch {torch.__version__} cannot use it. "
            f"`lorafit doctor` says more. {ON_THE_CPU}"
        )


def main(address: str) -> None:
    faulthandler.enable()
    skip_collection_at_exit()
    rank = int(os.environ["RANK"])
    worker = Worker(Channel(address, rank))
    if rank == 0:
        logging.getLogger("lorafit").setLevel(logging.INFO)
        logging.getLogger("lorafit").addHandler(ToLauncher(worker.channel))
    try:
        worker.work()
    except (Exception, SystemExit) as error:
        with suppress(OSError):  # the log may be on the disk whose filling is the error
            traceback.print_exc()
        worker.channel.send(replace(Failure.of(error, f"Rank {rank}"), was_training=worker.is_training))
        os._exit(1)  # an orderly exit could wait for ever on the other ranks


if __name__ == "__main__":
    main(sys.argv[1])
