"""What the plan is told of a model whose family has no specs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorafit.adapters.spec import Projection
from lorafit.config.model import ModelConfig

SURVEYED_EXCESS = 1.1  # the factor by which the estimate may overstate a model whose weights were counted


@dataclass(frozen=True)
class Survey:
    projections: list[Projection]  # all that can take an adapter
    lookalike: dict[str, Any]  # the config.json of a Llama with as many weights


type Surveyor = Callable[[ModelConfig], Survey]
