"""Sample episodes from a policy, with tools and environments, and score them. docs/rl.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorafit.data.prompts import Prompt
    from lorafit.rl.checks import Alarms, check_sync
    from lorafit.rl.episode import Episode, Group, Turn
    from lorafit.rl.rollouts import Rollouts
    from lorafit.rl.teacher import Teacher

__all__ = ["Alarms", "Episode", "Group", "Prompt", "Rollouts", "Teacher", "Turn", "check_sync"]

# Each name is imported on first use, because every process that runs a reward or a tool imports this package.
_MODULES = {
    "data.prompts": ("Prompt",),
    "rl.checks": ("Alarms", "check_sync"),
    "rl.episode": ("Episode", "Group", "Turn"),
    "rl.rollouts": ("Rollouts",),
    "rl.teacher": ("Teacher",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"lorafit.{module}"), name)
    raise AttributeError(f"module 'lorafit.rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
