"""The learning rate at each step."""

import math

from lorafit.config.schema import OptimizerConfig

WARMUP_PERCENT = 3


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """`step` counts from 1. As in transformers, except that the warm-up starts one step in, so no step has rate 0."""
    assert optimizer.lr is not None, "the launcher fills in the default"
    warmup = math.ceil(steps * WARMUP_PERCENT / 100) if optimizer.warmup_steps is None else optimizer.warmup_steps
    if step <= warmup:
        return optimizer.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optimizer.lr * factors[optimizer.schedule]
