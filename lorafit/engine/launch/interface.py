"""The network interface on which this node reaches the others.

Left to itself gloo takes the address of the machine's own name, which on Debian and Ubuntu is 127.0.1.1.
"""

import socket
from typing import TYPE_CHECKING

import psutil

from lorafit.engine.launch.nodes import Nodes

if TYPE_CHECKING:
    from torch.distributed import Store

PEER_KEY = "lorafit/address of node 1"


def interface_to_peers(nodes: Nodes, store: "Store") -> str:
    """Every node calls it, with node 0's `store`.

    The other nodes take their route to node 0. On node 0 that name may be loopback too, so it routes back to node 1.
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
