"""What a task is, and what it is given. Imports no torch."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from lorafit.config.lora import LoraConfig
from lorafit.config.schema import Config
from lorafit.runs.events import Event

if TYPE_CHECKING:
    from lorafit.data.chat.renderer import Renderer
    from lorafit.data.dataset import Dataset, Splits
    from lorafit.engine.engine import Engine
    from lorafit.runs.comparison import Comparison

MODULES = {
    "sft": "lorafit.tasks.sft",
    "dpo": "lorafit.tasks.dpo.train",
    "grpo": "lorafit.tasks.grpo.train",
    "distill": "lorafit.tasks.distill.train",
}


@dataclass(frozen=True)
class Job:
    """One run. Its config may differ from that of the engine's plan in whatever needs no other engine."""

    config: Config
    resume: bool = False
    show: Callable[[Event], None] = lambda event: None
    told_to_stop: Callable[[], bool] = lambda: False
    shares_engine: bool = False  # other runs will follow it on the same engine and sampler


class Task(Protocol):
    """A module with these functions. They leave the engine as they found it, so that it can serve another run."""

    def load_data(self, config: Config, renderer: "Renderer") -> "Splits[Any]": ...

    def train(self, job: Job, engine: "Engine", data: "Splits[Any]") -> None: ...

    def compare_with_base(
        self, config: Config, engine: "Engine", held_out: "Dataset[Any]", start: LoraConfig
    ) -> "Comparison":
        """For `lorafit eval`. The adapter is the one that `config` starts from; its run had the section `start`."""


def find_task(name: str) -> Task:
    return cast(Task, importlib.import_module(MODULES[name]))
