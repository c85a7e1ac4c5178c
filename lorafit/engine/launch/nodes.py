"""Which machines take part, from the flags or from Slurm."""

import logging
import os
import re
from dataclasses import dataclass

from lorafit.errors import InputError

log = logging.getLogger(__name__)

ENDPOINT = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>\d{1,5})")
RESERVED_STEPS = 0xFFFFFFF0  # Slurm's ids from here on are those of the batch script and of salloc's shell


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    host: str = "127.0.0.1"  # node 0's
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
