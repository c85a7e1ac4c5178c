"""A Trainer with the one adapter that a recipe trains."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from lorafit.adapters.init import starting_adapter
from lorafit.adapters.resolve import adapter_spec
from lorafit.backends import build
from lorafit.backends.protocol import LossFn, NamedTensors, StepResult
from lorafit.data.datum import Datum
from lorafit.models.weights import Sliceable
from lorafit.plan.plan import Plan
from lorafit.world import World


class Trainer:
    clip: float | None = 1.0

    def __init__(self, plan: Plan, world: World, weights: Iterable[tuple[str, Sliceable]] | None = None) -> None:
        settings, self.base = plan.settings, build.build_trainer(plan, world, weights)
        self.spec = adapter_spec(settings.lora, self.base.projections, self.base.tables, settings.model)
        self.adapter = self.base.add_adapter(self.spec, settings.optimizer, settings.train.seed)
        self.load_adapter(starting_adapter(settings.lora, self.spec, settings.train.seed, settings.model))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def forward_backward(self, batch: Sequence[Datum], loss_fn: LossFn, **settings: Any) -> None:
        self.base.forward_backward(self.adapter, batch, loss_fn, **settings)

    def step(self, lr: float) -> StepResult:
        return self.base.step(self.adapter, lr, self.clip)

    def logprobs(self, batch: Sequence[Datum], *, adapter: bool | Tensor = True, temperature: float = 1.0) -> Tensor:
        if isinstance(adapter, bool):
            return self.base.logprobs(self.adapter if adapter else None, batch, temperature=temperature)
        other = self.base.add_adapter(self.spec, None)
        other.flat.values.copy_(adapter)
        return self.base.logprobs(other, batch, temperature=temperature)

    def probe_memory(self, longest: int) -> None:
        self.base.probe_memory(self.adapter, longest)

    def snapshot(self) -> Tensor:
        return self.adapter.flat.values.clone()

    def restore(self, snapshot: Tensor) -> None:
        self.adapter.flat.values.copy_(snapshot)
        self.adapter.is_laid_out = False

    def adapter_state(self) -> Iterator[tuple[str, Tensor]]:
        return self.adapter.tensors()

    def load_adapter(self, tensors: NamedTensors) -> None:
        self.base.load_adapter(self.adapter, tensors)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        return self.adapter.state()

    def load_state(self, tensors: NamedTensors, steps: int) -> None:
        self.base.load_state(self.adapter, tensors, steps)

    def merged_tensors(self, everything: bool = False) -> Iterator[dict[str, Tensor]]:
        return self.base.merged_tensors(self.adapter, everything)


build_trainer = Trainer
