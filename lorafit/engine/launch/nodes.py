"""Which machines take part, from the flags or from Slurm, and how they reach each other."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from lorafit.errors import InputError, RunError

if TYPE_CHECKING:
    from torch.distributed import Store

log = logging.getLogger(__name__)

ENDPOINT = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>\d{1,5})")
PEER_KEY = "lorafit/address of node 1"
RESERVED_STEPS = 0xFFFFFFF0  # Slurm's ids from here on are those of the batch script and of salloc's shell


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    host: str = "127.0.0.1"  # the address of node 0
    port: int = 0  # 0 takes a free one

    @property
    def on_loopback(self) -> bool:
        return self.host == "localhost" or self.host.startswith("127.")


def find_nodes(count: int | None = None, rank: int | None = None, endpoint: str | None = None) -> Nodes:
    """Flags win over the environment."""
    count = count or _slurm_nodes(started_by_hand=rank is not None or endpoint is not None)
    if count == 1 and not rank:
        if endpoint:
            log.warning("--rdzv-endpoint has no effect on one node, which takes a free port on loopback")
        return Nodes()
    rank = _number("SLURM_NODEID") if rank is None else rank
    match = ENDPOINT.fullmatch(endpoint or _endpoint_from_environment())
    problems = []
    if rank is None or rank >= count:
        problems.append(f"--node-rank: with --nnodes {count}, give each node its own, from 0 to {count - 1}")
    if count > 1 and not (match and 0 < int(match["port"]) < 65535):
        problems.append("--rdzv-endpoint: give every node the same HOST:PORT: node 0's address and a free port")
    if problems or rank is None or match is None:
        raise InputError(*problems)
    return Nodes(count, rank, match["host"], int(match["port"]))


def _slurm_nodes(started_by_hand: bool) -> int:
    """A batch script or a shell sees the allocation's nodes too, but only `srun` starts the command on each."""
    count = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    in_step = _number("SLURM_STEP_NUM_NODES", "SLURM_STEP_ID") is not None or bool(_number("SLURM_NODEID"))
    in_shell = "SLURM_PTY_PORT" in os.environ or (_number("SLURM_STEP_ID") or 0) >= RESERVED_STEPS
    if count == 1 or started_by_hand or (in_step and not in_shell):
        return count
    log.warning("Slurm gave this job %d nodes, but only this one trains: start lorafit with srun to use all.", count)
    return 1


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def _endpoint_from_environment() -> str:
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]  # gpu[07-09,12],cpu1 -> gpu07
    port = _number("MASTER_PORT") or 20000 + (_number("SLURM_JOB_ID") or 0) % 10000
    return f"{os.environ.get('MASTER_ADDR') or first}:{port}"


@contextmanager
def meeting(nodes: Nodes) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch's DistError is a RuntimeError
        raise RunError(f"The nodes could not meet at {nodes.host}:{nodes.port}: {error}") from error


def interface_to_peers(nodes: Nodes, store: "Store") -> str:
    """Returns the network interface on which this node reaches the others. Every node must call it.

    Left to itself, gloo takes the address of the machine's own name, which on Debian and Ubuntu is 127.0.1.1. The other
    nodes take their route to node 0. Node 0's name may be loopback on node 0 itself, so it takes its route to node 1.
    """
    peer = store.get(PEER_KEY).decode() if nodes.rank == 0 else nodes.host.strip("[]")
    address = _own_address(peer, nodes.port)
    if nodes.rank == 1:
        store.set(PEER_KEY, address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return name
    raise OSError(f"no network interface has this node's address, {address}")


def _own_address(peer: str, port: int) -> str:
    """Connecting a UDP socket only looks the route up, and sends nothing."""
    error = OSError(f"{peer} has no address")
    for family, kind, _, _, address in socket.getaddrinfo(peer, port, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError as unreachable:  # a name may also have an IPv6 address to which there is no route
            error = unreachable
    raise error
