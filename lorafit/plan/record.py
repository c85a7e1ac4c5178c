"""plan.json: what was chosen for each `auto`, and the estimate that it was chosen by."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lorafit.plan.host import host_phase
from lorafit.plan.memory import Phase, estimate
from lorafit.plan.plan import Plan
from lorafit.plan.teacher import placed_teacher


def plan_record(plan: Plan, kernels: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`kernels` is what the run's check on its own card found; null until then, and on a CPU."""
    sampler = {"sampler": plan.sampler, "rollout_tensor": plan.rollout_tensor, "merge_lora": plan.merge_lora}
    return {
        "backend": plan.config.backend,
        "loader": plan.loader,
        "dtype": plan.dtype,
        "compile": plan.compile,
        "layout": asdict(plan.layout) | {"data": plan.layout.data},
        "recompute": plan.recompute.model_dump(),
        "micro_batch_tokens": plan.micro_batch_tokens,
        "offload_base": plan.offload_base,
        **(sampler if plan.config.samples else {}),
        "reasons": list(plan.reasons),
        **({"teacher_backend": teacher.config.backend} if (teacher := placed_teacher(plan)) else {}),
        "kernels": kernels,
        "gpu": plan.gpu and plan.gpu.name,
        "capability": plan.capability,
        "gpu_memory_gib": plan.gpu_memory,
        "memory_gib": {phase.name: _figures(phase) for phase in estimate(plan)},
        "host_memory_gib": _figures(host) if (host := host_phase(plan)) else None,
    }


def _figures(phase: Phase) -> dict[str, float | None]:
    figures = phase.rows | {"total": phase.total, "left": phase.left}
    return {name: None if gib is None else round(gib, 6) for name, gib in figures.items()}
