"""Reinforcement learning."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("train", "evaluate"):
        raise AttributeError(name)
    from lorafit.tasks.grpo import method

    return getattr(method, name)
