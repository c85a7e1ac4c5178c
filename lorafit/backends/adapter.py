"""This rank's part of one adapter on a Trainer's base: its values, gradient and optimizer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.flat import FlatBuffer
from lorafit.backends.lora import Lora, stacked_rank
from lorafit.backends.products import Product
from lorafit.backends.protocol import NamedTensors
from lorafit.config.schema import OptimizerConfig
from lorafit.data.example import Example
from lorafit.world import World


class AdapterState:
    """It starts as zeros. With no `optimizer` it is frozen, and has neither a gradient nor moments."""

    def __init__(
        self,
        spec: AdapterSpec,
        optimizer: OptimizerConfig | None,
        seed: int,
        products: Sequence[Product],
        dtype: torch.dtype,
        world: World,
    ) -> None:
        self.spec, self.seed = spec, seed
        self.loras: dict[Product, Lora] = {}
        owners: dict[str, Lora] = {}
        for product in (product for product in products if stacked_rank(spec, product.stacks[0])):
            lora = self.loras[product] = Lora(spec, product.stacks, product.split, product.spare, dtype, world.device)
            if (owner := owners.setdefault(lora.factors[0].places[0].name, lora)) is not lora:
                lora.share_a(owner)
        factors = [factor for lora in self.loras.values() for factor in lora.factors]
        self.flat = FlatBuffer(factors, spec, world, trainable=optimizer is not None)
        self.is_laid_out = False  # whether the working copies have these values
        self.steps = self.passes = 0  # optimizer steps taken, and forward_backward calls since the last
        self.computed_tokens = 0  # in those calls, over all the ranks
        self.sums: dict[str, Tensor] = {}  # this rank's share of the step's loss and metrics
        self.batch: Sequence[Example] = ()  # the latest, in which to look for the cause of a loss that is not finite
        self._moments: dict[str, Tensor] = {}
        if optimizer is not None:
            values = self.flat.values
            self._moments = {"exp_avg": torch.zeros_like(values), "exp_avg_sq": torch.zeros_like(values)}
            self._optimizer = torch.optim.AdamW(
                [values], betas=optimizer.betas, eps=optimizer.eps, weight_decay=optimizer.weight_decay, fused=True
            )

    def update(self, lr: float, gradient_scale: float) -> None:
        """One AdamW step on the summed gradient."""
        values = self.flat.values
        assert values.grad is not None
        if gradient_scale != 1:
            values.grad.mul_(gradient_scale)
        self._optimizer.state[values] = {"step": values.new_full((), self.steps), **self._moments}
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self.steps += 1
        self.is_laid_out = False

    def discard_gradient(self) -> None:
        self.passes, self.computed_tokens, self.sums, self.batch = 0, 0, {}, ()
        self.flat.clear_gradients()

    def copy_from(self, other: "AdapterState", weight: float = 1.0) -> None:
        """Move this share of the way to the values of another adapter with the same spec. The moments stay."""
        if weight == 1:
            self.flat.values.copy_(other.flat.values)
        else:
            self.flat.values.lerp_(other.flat.values, weight)
        self.is_laid_out = False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors on the CPU, layer by layer. All ranks must exhaust it; only rank 0 gets any."""
        return self.flat.gather(self._buffers(moments=False))

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """As `tensors`, each followed by Adam's `<name>.exp_avg` and `<name>.exp_avg_sq`."""
        return self.flat.gather(self._buffers(moments=True))

    def fill(self, tensors: NamedTensors, moments: bool) -> set[str]:
        """From whole tensors, which every rank supplies. Returns the names of those that did not come."""
        self.is_laid_out = False
        return self.flat.scatter(tensors, self._buffers(moments))

    def _buffers(self, moments: bool) -> dict[str, Tensor]:
        return {"": self.flat.values} | {f".{name}": moment for name, moment in self._moments.items() if moments}
