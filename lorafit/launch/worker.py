"""One rank. torchrun starts it as `python -m lorafit.launch.worker CHANNEL`.

torch is imported only once the line to the launcher is open, so that a rank cannot be orphaned while it imports.
"""

import faulthandler
import logging
import os
import pkgutil
import sys
import traceback
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorafit.errors import InputError, RunError
from lorafit.launch.assignment import Assignment
from lorafit.launch.channel import Channel, Done, Joined, Logged
from lorafit.launch.failure import Failure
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


@dataclass
class Worker:
    channel: Channel
    rank: int
    is_training: bool = False

    def work(self) -> None:
        assignment: Assignment = self.channel.inbox.get()
        import torch.distributed as dist

        from lorafit.loops.job import Job
        from lorafit.world import World

        world = World.join()
        assignment = self._agree(assignment, world)
        job = Job(assignment.plan, world, assignment.resume, self._show, lambda: self.channel.told_to_stop)
        pkgutil.resolve_name(assignment.entry)(job)
        world.any(False)  # no rank leaves while another may still need it
        self.channel.send(Done())
        dist.destroy_process_group()

    def _agree(self, own: Assignment, world: "World") -> Assignment:
        """Each node planned for itself. All follow node 0, once it is clear that they were asked for the same run."""
        first, attempt = world.on_leader(lambda: (own, uuid.uuid4().hex[:8]))
        self.channel.send(Joined(RunFolder(first.plan.config.output_dir).logs / f"failure-{attempt}.json"))
        if different := own.differences(first):
            raise InputError(
                f"{', '.join(different)}: rank {self.rank} differs from node 0; give all nodes one command"
            )
        return first

    def _show(self, event: Event) -> None:
        self.is_training |= isinstance(event, Started)
        if os.environ["LOCAL_RANK"] == "0":
            self.channel.send(event)

    def describe(self, error: BaseException) -> Failure:
        if isinstance(error, InputError):
            return Failure("input", list(error.problems))
        if isinstance(error, RunError):
            return Failure("run", [str(error)])
        summary = f"Rank {self.rank} failed: {type(error).__name__}: {error}"
        if type(error).__name__ == "OutOfMemoryError":  # by name, as torch itself may be what failed to import
            return Failure("memory", [f"Rank {self.rank} ran out of GPU memory."], self.is_training)
        if type(error).__name__.startswith("Dist") or "gloo/transport" in str(error):
            return Failure("lost peer", [summary])
        return Failure("run", [f"{summary}\n\n{''.join(traceback.format_exception(error))}"])


def main(address: str) -> None:
    faulthandler.enable()
    rank = int(os.environ["RANK"])
    worker = Worker(Channel(address, rank), rank)
    if rank == 0:
        logging.getLogger("lorafit").setLevel(logging.INFO)
        logging.getLogger("lorafit").addHandler(ToLauncher(worker.channel))
    try:
        worker.work()
    except (Exception, SystemExit) as error:
        with suppress(OSError):  # the log may be on the disk whose filling is the error
            traceback.print_exc()
        worker.channel.send(worker.describe(error))
        os._exit(1)  # an orderly exit could wait for ever on the other ranks


if __name__ == "__main__":
    main(sys.argv[1])
