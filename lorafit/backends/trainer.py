"""The part of a Trainer that is the same on every backend: packing, the optimizer, the guard and the state."""

import math
import resource
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.adapter import Adapter
from lorafit.backends.guard import describe, first_bad_output
from lorafit.backends.pack import DevicePack
from lorafit.backends.parameters import Parameters
from lorafit.backends.protocol import LossFn, NamedTensors, StepResult, Targets
from lorafit.data.example import Example
from lorafit.data.packing import Indices, computed_tokens, make_pack, plan_packs, target_offsets
from lorafit.errors import InputError, RunError
from lorafit.plan.plan import Plan
from lorafit.world import World

# Given a pack's log-probs and entropies, returns the loss to run backward from.
type Finish = Callable[[DevicePack, Tensor, Tensor | None], Tensor]


class Seat(NamedTuple):
    """This rank's place in the layout."""

    data_rank: int
    reports: bool  # of the ranks that compute the same log-probs, one reports them
    dropout_stream: int  # the same on tensor ranks, and different on all others


class BaseTrainer(ABC):
    """A backend supplies the model, with its Adapters in place, and runs packs through it."""

    def __init__(self, plan: Plan, world: World, spec: AdapterSpec, model: nn.Module, seat: Seat) -> None:
        self.plan, self.world, self.spec, self.model, self.seat = plan, world, spec, model, seat
        self.packing = plan.config.data.packing
        factors = [factor for module in model.modules() if isinstance(module, Adapter) for factor in module.factors]
        self.parameters = Parameters(factors, spec, world)
        values, settings = self.parameters.values, plan.config.optimizer
        self.optimizer = torch.optim.AdamW(
            [values], betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay, fused=True
        )
        self._moments = {"exp_avg": torch.zeros_like(values), "exp_avg_sq": torch.zeros_like(values)}
        self._sums: dict[str, Tensor] = {}
        self._batch: Sequence[Example] = ()
        self._begin_step(0)

    @abstractmethod
    def run_packs(self, packs: list[DevicePack], finish: Finish, temperature: float, entropy: bool) -> None:
        """Run each pack forward, call `finish` where log-probs come out and, if gradients are on, run backward."""

    @abstractmethod
    def reset_magnitudes(self) -> None:
        """Call each Adapter's `reset_magnitude` with its base weight."""

    @abstractmethod
    def layers(self) -> dict[str, nn.Module]:
        """This rank's layers in order, under names that a user knows."""

    def padded_size(self, tokens: int) -> int:
        multiple = self.plan.layout.token_multiple
        return max(math.ceil(tokens / multiple), 2) * multiple  # one token on a rank would be compiled apart

    def forward_backward(
        self, batch: Sequence[Example], loss_fn: LossFn, *, temperature: float = 1.0, entropy: bool = False
    ) -> None:
        offsets = target_offsets(batch)

        def finish(pack: DevicePack, logprobs: Tensor, entropies: Tensor | None) -> Tensor:
            targets = Targets(logprobs, entropies, pack.sequence, pack.index, int(offsets[-1]), len(batch))
            loss, metrics = loss_fn(targets)
            if self.seat.reports:
                for name, value in {"loss": loss, **metrics}.items():
                    self._sums[name] = value.detach().double() + self._sums.get(name, 0)
            return loss

        self._batch = batch
        self._seed_dropout()
        self._set_training(True)
        packs, computed = self._packs(batch, offsets)
        self._computed_tokens += computed
        with torch.enable_grad():
            self.run_packs(packs, finish, temperature, entropy)

    def step(self, lr: float) -> StepResult:
        try:
            result = self._checked_result()
            clip = self.plan.config.optimizer.clip
            if clip and result.grad_norm > clip:
                self.parameters.gradients.mul_(clip / (result.grad_norm + 1e-6))
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
            self._steps += 1
        finally:
            self._begin_step(self._steps)
        return result

    def logprobs(self, batch: Sequence[Example], *, adapter: bool | Tensor = True, temperature: float = 1.0) -> Tensor:
        offsets, found = target_offsets(batch), []

        def finish(pack: DevicePack, logprobs: Tensor, _: Tensor | None) -> Tensor:
            if self.seat.reports:
                found.append((pack.index, logprobs))
            return logprobs.sum()

        self._set_training(False)
        with torch.no_grad(), self._using(adapter):
            self.run_packs(self._packs(batch, offsets)[0], finish, temperature, False)
        result = np.empty(offsets[-1], np.float32)
        for parts in self.world.share([(index.cpu().numpy(), values.cpu().numpy()) for index, values in found]):
            for index, values in parts:
                result[index] = values
        return torch.from_numpy(result)

    def rehearse(self, longest: int) -> None:
        """Run the largest micro-batches and discard their gradient, so that a lack of memory shows before step 1."""
        budget, layout = max(self.plan.micro_batch_tokens, longest), self.plan.layout
        lengths = [longest] * (budget // longest) + [budget % longest] if self.packing else [longest]
        lengths *= layout.data * layout.pipeline
        random = np.random.default_rng(0)  # so that a router spreads the tokens, and no prefix is shared
        batch = [Example(random.integers(97, size=length), np.ones(length, bool)) for length in lengths if length > 1]
        self.forward_backward(batch, lambda targets: (targets.logprobs.mean(), {}))
        self._begin_step(self._steps)

    def snapshot(self) -> Tensor:
        return self.parameters.values.clone()

    def restore(self, snapshot: Tensor) -> None:
        self.parameters.values.copy_(snapshot)

    def adapter_state(self) -> Iterator[tuple[str, Tensor]]:
        return self.parameters.gather({"": self.parameters.values})

    def load_adapter(self, tensors: NamedTensors) -> None:
        missing = self.parameters.scatter(tensors, {"": self.parameters.values})
        if self.spec.dora and missing == {site.magnitude_name for site in self.spec.sites.values()}:
            self.reset_magnitudes()  # a fresh adapter takes them from the base
        elif missing:
            raise InputError(f"The adapter being loaded lacks {describe(sorted(missing))}.")

    def state(self) -> Iterator[tuple[str, Tensor]]:
        return self.parameters.gather(self._state_buffers())

    def load_state(self, tensors: NamedTensors, steps: int) -> None:
        if missing := self.parameters.scatter(tensors, self._state_buffers()):
            raise InputError(f"The checkpoint lacks {describe(sorted(missing))}.")
        self._begin_step(steps)

    @contextmanager
    def base_offloaded(self) -> Iterator[None]:
        frozen = [t for t in (*self.model.parameters(), *self.model.buffers()) if t.is_cuda and not t.requires_grad]
        for tensor in frozen:
            tensor.data = tensor.data.to("cpu", non_blocking=True)  # into pinned memory, which torch keeps for reuse
        if frozen:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        try:
            yield
        finally:
            for tensor in frozen:
                tensor.data = tensor.data.to(self.world.device, non_blocking=True)

    def _state_buffers(self) -> dict[str, Tensor]:
        return {"": self.parameters.values} | {f".{name}": moment for name, moment in self._moments.items()}

    def _begin_step(self, steps: int) -> None:
        self._steps, self._passes, self._computed_tokens = steps, 0, 0
        self._sums.clear()
        self.parameters.clear_gradients()
        count = torch.full((), float(steps), device=self.world.device)
        self.optimizer.state[self.parameters.values] = {"step": count, **self._moments}

    def _seed_dropout(self) -> None:
        """The masks follow from the seed and the step's number, so a checkpoint needs no generator's state."""
        self._passes += 1
        if self.spec.dropout:
            entropy = [self.plan.config.train.seed, self._steps, self._passes, self.seat.dropout_stream]
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def _packs(self, batch: Sequence[Example], offsets: Indices) -> tuple[list[DevicePack], int]:
        """This rank's packs, and the tokens that all the ranks compute."""
        plan = self.plan
        shares = plan_packs(
            batch, plan.micro_batch_tokens, plan.layout.data, self.packing, plan.config.train.share_prefixes
        )
        packs = (make_pack(batch, tree, offsets, self.padded_size(tree.size)) for tree in shares[self.seat.data_rank])
        return [DevicePack.send(pack, self.world.device) for pack in packs], computed_tokens(shares)

    @contextmanager
    def _using(self, adapter: bool | Tensor) -> Iterator[None]:
        """The base is the model with a zero adapter: it runs the same code, and nothing is compiled for it."""
        if adapter is True:
            yield
            return
        own = self.snapshot()
        try:
            self.restore(adapter if isinstance(adapter, Tensor) else torch.zeros_like(own))
            if adapter is False and self.spec.dora:
                self.reset_magnitudes()
            yield
        finally:
            self.restore(own)

    def _checked_result(self) -> StepResult:
        """The step's one wait for the device."""
        squares, *sums = torch.stack([self.parameters.sum_gradients(), *self._sums.values()]).tolist()
        report = (squares, dict(zip(self._sums, sums, strict=True)), self.parameters.unreached(), self._peak_gib())
        all_squares, all_sums, unreached, peaks = zip(*self.world.share(report), strict=True)
        if names := self._in_model_order(unreached):
            raise RunError(f"Step {self._steps + 1}: backward did not reach {describe(names)}. Nothing was updated.")
        totals: dict[str, float] = defaultdict(float)
        for name, value in (item for sums in all_sums for item in sums.items()):
            totals[name] += value
        loss, norm = totals.pop("loss"), math.sqrt(sum(all_squares))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise RunError(
                f"Step {self._steps + 1}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. {self._diagnose()} "
                "Nothing was updated. Try a lower optimizer.lr, or model.dtype=float32."
            )
        return StepResult(loss, norm, dict(totals), max(peaks), self._computed_tokens)

    def _diagnose(self) -> str:
        with first_bad_output(self.layers()) as found:
            self.logprobs(self._batch)
        if layers := [name for names in self.world.share(found) for name in names]:
            return f"The first output that is not finite is that of {layers[0]}."
        if names := self._in_model_order(self.world.share(self.parameters.not_finite())):
            return f"The gradient is not finite in {describe(names[::-1])}."
        return "Every layer's output and gradient is finite, so the loss function overflowed."

    def _in_model_order(self, names_by_rank: Sequence[list[str]]) -> list[str]:
        names = {name for names in names_by_rank for name in names}
        return [name for name in self.parameters.shapes if name in names] if names else []

    def _peak_gib(self) -> float:
        if self.world.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
