"""Takes a few steps at one layout, and compares them with those of transformers."""

from pathlib import Path

import torch
from torch import Tensor

from lorafit.adapters.resolve import adapter_spec
from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.build import build_trainer
from lorafit.config.engine import EngineSettings
from lorafit.doctor.checks import CheckResult, TrainingCheck
from lorafit.doctor.reference import (
    LONG,
    LR,
    OPTIMIZER,
    TrainingOutcome,
    random_adapter,
    random_batches,
    train_reference,
)
from lorafit.plan.layout import AXES
from lorafit.plan.plan import Plan
from lorafit.plan.planner import make_plan
from lorafit.world import World

FIGURES = ("loss", "gradient", "update")
FLOAT32_LIMIT = 1e-4
# In bf16, the gradient and the update may be this many times as far from float32 as transformers' own in bf16 are.
# The loss is a mean in which errors cancel by chance, so it has a fixed limit.
BF16_MULTIPLE, BF16_LOSS_LIMIT = 2, 1e-3


class TrainingChecker:
    """`models` has a folder for each of the tiny models."""

    def __init__(self, models: Path, world: World) -> None:
        self.models, self.world = models, world
        self._references: dict[tuple[str, str, str], TrainingOutcome] = {}

    def run(self, check: TrainingCheck) -> list[CheckResult]:
        """Every rank calls it, and rank 0 gets the row."""
        torch.compiler.reset()  # or the checks' graphs would add up to the compiler's limit
        trainer = build_trainer(self._plan(check), self.world)
        spec = adapter_spec(trainer.plan.settings.lora, trainer.projections)
        adapter, start, losses = trainer.add_adapter(spec, OPTIMIZER), random_adapter(spec), []
        trainer.load_adapter(adapter, start.items())
        for batch in random_batches(long=check.dtype == "bfloat16"):
            trainer.forward_backward(adapter, batch, lambda found: (-found.logprobs.sum() / found.batch_tokens, {}))
            losses.append(trainer.step(adapter, LR, clip=None).loss)
        state = dict(adapter.state())
        if not self.world.is_leader:
            return []
        gradients = {name: state[f"{name}.exp_avg"] for name in start}
        updates = {name: state[name] - start[name] for name in start}
        return [self._judge(check, spec, TrainingOutcome(losses, gradients, updates))]

    def _plan(self, check: TrainingCheck) -> Plan:
        longest = LONG + 300 if check.dtype == "bfloat16" else 96  # a batch of short examples then takes several packs
        settings = {
            "backend": check.backend,
            "model": {"path": str(self.models / check.model), "dtype": check.dtype},
            "data": {"max_length": longest},
            "parallel": {axis: getattr(check.layout, axis) for axis in AXES},
            "recompute": {"granularity": "full", "offload": True} if check.offload else {"granularity": "none"},
            "train": {"compile": check.compile, "micro_batch_tokens": longest},
        }
        return make_plan(EngineSettings.model_validate(settings), self.world.size)

    def _judge(self, check: TrainingCheck, spec: AdapterSpec, ours: TrainingOutcome) -> CheckResult:
        exact, limits = self._reference(check, spec, "float32"), [FLOAT32_LIMIT] * len(FIGURES)
        if check.dtype == "bfloat16":
            _, *rounding = errors(self._reference(check, spec, "bfloat16"), exact)
            limits = [BF16_LOSS_LIMIT, *(BF16_MULTIPLE * error for error in rounding)]
        figures = list(zip(FIGURES, errors(ours, exact), limits, strict=True))
        detail = ", ".join(f"{name} {error:.1e} ({limit:.1e})" for name, error, limit in figures)
        return CheckResult(check.name, "ok" if all(error <= limit for _, error, limit in figures) else "FAILED", detail)

    def _reference(self, check: TrainingCheck, spec: AdapterSpec, dtype: str) -> TrainingOutcome:
        key = check.model, check.dtype, dtype
        if key not in self._references:
            start, batches = random_adapter(spec), random_batches(long=check.dtype == "bfloat16")
            folder = self.models / check.model
            self._references[key] = train_reference(folder, getattr(torch, dtype), spec, start, batches)
        return self._references[key]


def errors(found: TrainingOutcome, exact: TrainingOutcome) -> list[float]:
    """Returns the worst relative error of a step's loss, a tensor's gradient and its update. NaN stays NaN."""
    losses = (torch.tensor(found.losses).double() / torch.tensor(exact.losses) - 1).abs().max().item()
    return [losses, _worst(found.gradients, exact.gradients), _worst(found.updates, exact.updates)]


def _worst(found: dict[str, Tensor], exact: dict[str, Tensor]) -> float:
    return torch.stack([(found[name] - tensor).norm() / tensor.norm() for name, tensor in exact.items()]).max().item()
