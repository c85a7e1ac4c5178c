"""What each rank does for each check."""

import faulthandler
import gc
import json
import logging
from collections import defaultdict
from pathlib import Path

import torch

from lorafit.backends.kernel_check import check_kernels
from lorafit.config.engine import EngineSettings
from lorafit.doctor.checks import EXPERTS, MODELS, PATIENCE, Check, CheckResult, TrainingCheck
from lorafit.doctor.training import TrainingChecker, save_model
from lorafit.kernels.check import TOLERANCE, KernelFinding
from lorafit.kernels.choice import ADA, capability_of
from lorafit.plan.planner import make_plan
from lorafit.world import World

WINDOWED = {"use_sliding_window": True, "sliding_window": 128}
DENSE_FIRST = {"mlp_only_layers": [0]}
# A GPU's libraries choose their code by size, so it gets Qwen3-30B-A3B's widths.
REAL_WIDTHS = {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "vocab_size": 151936}
REAL_WIDTHS |= {"num_attention_heads": 32, "head_dim": 128}


class DoctorRank:
    """Any error ends the ranks, since it leaves the others waiting and perhaps a GPU unusable."""

    def __init__(self, world: World) -> None:
        self.world = world
        logging.getLogger("lorafit").handlers.clear()  # notices then go to the log, and not into the table
        torch.set_num_threads(min(torch.get_num_threads(), 4))  # more only slow a tiny model

    def save_models(self, folder: Path) -> None:
        for name in MODELS if self.world.is_leader else ():
            save_model(name, folder / name)
        self.world.barrier()
        self._training = TrainingChecker(folder, self.world)

    def run(self, check: Check) -> list[CheckResult]:
        faulthandler.dump_traceback_later(PATIENCE - 10)  # so that the log shows where a check hangs
        if isinstance(check, TrainingCheck):
            rows = self._training.run(check)
        else:
            rows = kernel_rows(self._training.models, self.world)
        self.world.barrier()  # no row is reported while a rank may still fail it
        gc.collect()  # the check's model holds memory, and process groups whose threads poll
        gc.freeze()  # what is left is long-lived, and need not be searched again
        return rows

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()


def kernel_rows(folder: Path, world: World) -> list[CheckResult]:
    """Runs a GPU run's own check of its kernels on every rank's device. It writes a config.json to `folder`."""
    shape = EXPERTS | WINDOWED | DENSE_FIRST | (REAL_WIDTHS if world.device.type == "cuda" else {})
    world.on_leader(lambda: (folder / "config.json").write_text(json.dumps(shape)))
    by_kernel: dict[str, list[tuple[int, KernelFinding]]] = defaultdict(list)
    for quantize in (None, "fp8") if capability_of(world.device) >= ADA else (None,):
        settings = EngineSettings.model_validate({"model": {"path": str(folder), "quantize": quantize}})
        plan = make_plan(settings, 1, check_memory=False)
        for rank, findings in enumerate(world.share(check_kernels(plan, world.device))):
            for finding in findings:
                by_kernel[f"kernel {finding.operation} {finding.kernel} {plan.dtype}"].append((rank, finding))
    return [_row(name, findings, TOLERANCE[getattr(torch, plan.dtype)]) for name, findings in by_kernel.items()]


def _row(name: str, findings: list[tuple[int, KernelFinding]], limit: float) -> CheckResult:
    if problems := {rank: finding.problem for rank, finding in findings if finding.problem}:
        return CheckResult(name, "FAILED", f"rank {', '.join(map(str, problems))}: {problems[min(problems)]}")
    return CheckResult(name, "ok", f"{max(finding.error or 0 for _, finding in findings):.1e} ({limit:.1e})")
