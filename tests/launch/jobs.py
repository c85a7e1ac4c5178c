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

    def prepare(self, plan):
        self.plan = plan

    def load_base(self):
        pass

    def probe_memory(self):
        pass

    def kernels(self):
        return {}

    def run_out_of_memory(self):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def raise_while_the_first_hangs(self):
        if self.world.is_leader:
            time.sleep(600)  # as in an NCCL collective, which does not notice a dead peer
        raise ZeroDivisionError("the real cause")

    def close(self):
        pass


class TightRank(FailingRank):
    """The last rank has memory enough only with recompute."""

    def probe_memory(self):
        if self.plan.recompute.granularity == "none" and not self.world.is_leader:
            self.run_out_of_memory()
