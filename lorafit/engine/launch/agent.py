"""torchrun, tied to the launcher's life: `python -m lorafit.engine.launch.agent CHANNEL COUNT RANK HOST PORT NPROC`."""

import os
import socket
import sys
from datetime import timedelta

from lorafit.engine.launch.channel import Channel, ExitCodes
from lorafit.engine.launch.collector import collect_rarely
from lorafit.engine.launch.failure import Failure
from lorafit.engine.launch.interface import interface_to_peers
from lorafit.engine.launch.nodes import Nodes

RENDEZVOUS_SECONDS = 1800


def run_torchrun(address: str, nodes: Nodes, nproc: int) -> None:
    from torch.distributed import TCPStore, run

    port, stores = nodes.port, []
    if nodes.on_loopback and nodes.rank == 0:
        # Left to itself the store listens on every interface. torchrun finds this one by its port, and shares it.
        listener = socket.create_server((nodes.host, port))
        port, fd = listener.getsockname()[1], listener.detach()
        stores.append(TCPStore(nodes.host, port, is_master=True, multi_tenant=True, master_listen_fd=fd))
    elif not nodes.on_loopback:
        # torchrun shares this store too, and the ranks inherit the variable.
        timeout, is_master = timedelta(seconds=RENDEZVOUS_SECONDS), nodes.rank == 0
        stores.append(TCPStore(nodes.host.strip("[]"), port, is_master=is_master, timeout=timeout, multi_tenant=True))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_to_peers(nodes, stores[0]))
    options = {
        "nnodes": nodes.count,
        "node-rank": nodes.rank,
        "nproc-per-node": nproc,
        "rdzv-backend": "static",
        "rdzv-endpoint": f"{nodes.host}:{port}",
        "rdzv-conf": f"timeout={RENDEZVOUS_SECONDS}",
        "log-dir": os.devnull,
        "signals-to-handle": "SIGQUIT",  # on SIGTERM it would kill ranks that are finishing their step
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    worker = [
        sys.executable,
        "-P",
        "-u",
        "-m",
        "lorafit.engine.launch.worker",
        address,
    ]  # torchrun's own command lacks -P
    run.run(run.parse_args([*words, "--no-python", *worker]))


def main(address: str, count: str, rank: str, host: str, port: str, nproc: str) -> None:
    channel = Channel(address, rank=None)
    collect_rarely()
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run_torchrun(address, Nodes(int(count), int(rank), host, int(port)), int(nproc))
    except ChildFailedError as error:
        channel.send(ExitCodes({rank: failure.exitcode for rank, failure in error.failures.items()}))
        sys.exit(1)
    except (DistError, OSError) as error:
        channel.send(Failure("run", [f"The nodes could not meet at {host}:{port}: {error}"]))
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
