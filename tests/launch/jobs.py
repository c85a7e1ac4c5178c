"""Ranks that fail or report, for the launcher to start in place of an Engine's."""

import socket
import time

import torch


class NetworkRank:
    def __init__(self, world):
        self.world = world

    def hosts(self):
        return self.world.share(socket.gethostname())

    def close(self):
        pass


class FailingRank:
    def __init__(self, world):
        self.world = world

    def run_out_of_memory(self):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def raise_while_the_first_hangs(self):
        if self.world.is_leader:
            time.sleep(600)  # as in an NCCL collective, which does not notice a dead peer
        raise ZeroDivisionError("the real cause")

    def close(self):
        pass
