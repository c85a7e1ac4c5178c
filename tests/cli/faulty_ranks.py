"""Ranks for `lorafit doctor --check`, each with a planted fault."""

import os
import signal
import time

from lorafit.doctor.checks import TrainingCheck
from lorafit.doctor.rank import DoctorRank


class CrashesAtPipeline(DoctorRank):
    def run(self, check):
        if self.world.rank == 1 and isinstance(check, TrainingCheck) and check.layout.pipeline > 1:
            raise RuntimeError("planted [red]\x1b[2J")
        return super().run(check)


class Dies(DoctorRank):
    def save_models(self, folder):
        os.kill(os.getpid(), signal.SIGKILL)


class Hangs(DoctorRank):
    def save_models(self, folder):
        time.sleep(600)
