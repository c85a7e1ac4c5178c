"""The process that starts a node's ranks. It imports what they need once, and then forks them.

On node 0 it also hosts the store through which all ranks meet.
"""

import faulthandler
import gc
import importlib
import os
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from lorafit.engine.launch.commands import Exited, Failure, StartRanks
from lorafit.engine.launch.nodes import Nodes, meeting
from lorafit.engine.launch.worker import StopFlag, Worker
from lorafit.processes import end_with_parent, fork, inherited_lines


def start_ranks(line: Connection, rank_lines: list[Connection], stop: StopFlag) -> Worker | None:
    """Returns a Worker in each new rank. In the agent it returns None, once they have all exited."""
    launch: StartRanks = line.recv()
    listener = _listen(launch.nodes) if launch.nodes.rank == 0 else None
    if listener:
        launch = replace(launch, nodes=replace(launch.nodes, port=listener.getsockname()[1]))
    _preload(launch)
    ranks = {}
    for local_rank, own in enumerate(rank_lines):
        if not (pid := fork()):
            for other in (line, listener, *rank_lines):
                if other and other is not own:
                    other.close()
            return Worker(launch, local_rank, len(rank_lines), own, stop)
        own.close()
        ranks[pid] = local_rank
    _store = listener and _host_store(launch.nodes, listener)  # only now, since it has a thread
    while ranks:
        pid, status = os.wait()
        if pid in ranks:
            line.send(Exited(ranks.pop(pid), os.waitstatus_to_exitcode(status)))
    return None


def _listen(nodes: Nodes) -> socket.socket:
    """Left to itself, torch's store would listen on every interface even for one node."""
    with meeting(nodes):
        if nodes.on_loopback:
            return socket.create_server((nodes.host, nodes.port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", nodes.port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", nodes.port))


def _host_store(nodes: Nodes, listener: socket.socket) -> object:
    from torch.distributed import TCPStore

    with meeting(nodes):
        return TCPStore(nodes.host.strip("[]"), nodes.port, is_master=True, master_listen_fd=listener.detach())


def _preload(launch: StartRanks) -> None:
    """A process that has initialised CUDA cannot fork a rank. Importing torch does not, but importing Megatron does."""
    plan, modules = launch.assignment.plan, ["torch.distributed"]
    if not launch.has_gpus:
        modules += [launch.assignment.entry.partition(":")[0], f"lorafit.backends.{plan.settings.backend}.trainer"]
        modules += ["lorafit.sampling.build"] if plan.settings.samples else []
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # no rank then searches these objects for garbage, which would also copy their pages
    gc.enable()


def main() -> None:
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    stop = StopFlag()
    lifeline, line, *rank_lines = inherited_lines()
    # A rank's vLLM has a supervisor of its own, and the process that restores outside servers must outlive the ranks.
    end_with_parent(lifeline, [line, *rank_lines], spares_sessions=True)
    try:
        worker = start_ranks(line, rank_lines, stop)
    except Exception as error:
        with suppress(OSError):  # the log's disk may be full
            traceback.print_exc()
        line.send(Failure.of(error, "Starting the ranks"))
        os._exit(1)
    if worker is None:
        os._exit(0)  # an orderly exit would only spend time on unloading torch
    worker.run()


if __name__ == "__main__":
    main()
