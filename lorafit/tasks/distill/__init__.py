"""Distillation."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("train", "evaluate"):
        raise AttributeError(name)
    from lorafit.tasks.distill import method

    return getattr(method, name)
