"""Train LoRA adapters: by one call such as `sft`, or step by step on an `Engine`."""

import importlib
from typing import TYPE_CHECKING, Any

from lorafit.errors import InputError, RunError

if TYPE_CHECKING:
    from lorafit import rl
    from lorafit.api.train import PointResult, RunResult, SweepResult
    from lorafit.backends.protocol import StepResult
    from lorafit.cli.main import main
    from lorafit.config.schema import Config
    from lorafit.data.datum import Datum
    from lorafit.data.preferences import Pair, Rated
    from lorafit.data.tokens import ImageSpan, Tokens
    from lorafit.engine.adapter import Adapter, Policy
    from lorafit.engine.engine import Engine
    from lorafit.engine.sampler import Sampler
    from lorafit.functions import distill, dpo, evaluate, grpo, kto, sft
    from lorafit.models.image import Image
    from lorafit.run import Run
    from lorafit.runs.comparison import EvalResult
    from lorafit.runs.score import Scores
    from lorafit.sampling.protocol import Completion, Request

__version__ = "0.2.0"
__all__ = [
    "Adapter", "Completion", "Config", "Datum", "Engine", "EvalResult", "Image", "ImageSpan", "InputError", "Pair",
    "PointResult", "Policy", "Rated", "Request", "Run", "RunError", "RunResult", "Sampler", "Scores", "StepResult",
    "SweepResult", "Tokens", "distill", "dpo", "evaluate", "grpo", "kto", "main", "rl", "sft",
]  # fmt: skip

# Each is imported when it is first used, so that `import lorafit` imports no torch.
_MODULES = {
    "api.train": ("PointResult", "RunResult", "SweepResult"),
    "cli.main": ("main",),
    "config.schema": ("Config",),
    "backends.protocol": ("StepResult",),
    "data.preferences": ("Pair", "Rated"),
    "engine.adapter": ("Adapter", "Policy"),
    "data.datum": ("Datum",),
    "data.tokens": ("ImageSpan", "Tokens"),
    "models.image": ("Image",),
    "engine.engine": ("Engine",),
    "engine.sampler": ("Sampler",),
    "functions": ("distill", "dpo", "evaluate", "grpo", "kto", "sft"),
    "run": ("Run",),
    "runs.comparison": ("EvalResult",),
    "runs.score": ("Scores",),
    "sampling.protocol": ("Completion", "Request"),
}


def __getattr__(name: str) -> Any:
    if name == "rl":
        return importlib.import_module("lorafit.rl")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"lorafit.{module}"), name)
    raise AttributeError(f"module 'lorafit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
