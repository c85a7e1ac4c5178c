"""This rank's part of one adapter on a Trainer's base: its values, gradient and optimizer."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from lorafit.adapters.merge import merge_block, round_stochastically
from lorafit.adapters.spec import AdapterSpec, Site
from lorafit.backends.flat import FlatBuffer
from lorafit.backends.lora import Lora, LoraLinear, stacked_rank
from lorafit.backends.protocol import NamedTensors
from lorafit.backends.sharding import ALL, Shard, Split, gather_whole, is_first
from lorafit.backends.tables import TablePlaces, table_loras
from lorafit.config.engine import AdamSettings
from lorafit.data.datum import Datum
from lorafit.world import World


class AdapterState:
    """An adapter starts as zeros. With no `optimizer` it is frozen, and has neither a gradient nor moments."""

    def __init__(
        self,
        spec: AdapterSpec,
        optimizer: AdamSettings | None,
        seed: int,
        linears: Sequence[LoraLinear],
        places: TablePlaces,
        dtype: torch.dtype,
        world: World,
    ) -> None:
        self.spec, self.optimizer, self.seed = spec, optimizer, seed
        self.loras: dict[LoraLinear, Lora] = {}
        owners: dict[str, Lora] = {}
        for linear in (linear for linear in linears if stacked_rank(spec, linear.stacks[0])):
            lora = self.loras[linear] = Lora(spec, linear.stacks, linear.split, linear.spare, dtype, world.device)
            if (owner := owners.setdefault(lora.factors[0].places[0].name, lora)) is not lora:
                lora.share_a(owner)
        self.embedding, self.head, factors = table_loras(spec, places, dtype, world.device)
        factors += [factor for lora in self.loras.values() for factor in lora.factors]
        tables = filter(None, (self.embedding, self.head))
        self._saved = {each.site.saved_name: each.saved for each in tables if each.saved is not None}
        self._sends_saved = is_first(filter(None, places.holders))
        self.flat = FlatBuffer(factors, spec, world, trainable=optimizer is not None)
        self.is_laid_out = False  # whether the working copies have these values
        self.steps = self.passes = 0  # optimizer steps taken, and forward_backward calls since the last
        self.computed_tokens = 0  # in those calls, over all the ranks
        self.sums: dict[str, Tensor] = {}  # this rank's share of the step's loss and metrics
        self.batch: Sequence[Datum] = ()  # the latest batch, which is run again if the loss is not finite
        self._moments: dict[str, Tensor] = {}
        if optimizer is not None:
            values = self.flat.values
            self._moments = {"exp_avg": torch.zeros_like(values), "exp_avg_sq": torch.zeros_like(values)}
            self._optimizer = torch.optim.AdamW([values], fused=True)

    def update(self, lr: float, gradient_scale: float) -> None:
        """Take one AdamW step on the summed gradient."""
        values = self.flat.values
        assert values.grad is not None and self.optimizer is not None
        if gradient_scale != 1:
            values.grad.mul_(gradient_scale)
        self._optimizer.state[values] = {"step": values.new_full((), self.steps), **self._moments}
        self._optimizer.param_groups[0].update(
            {key: getattr(self.optimizer, key) for key in AdamSettings.model_fields}, lr=lr
        )
        self._optimizer.step()
        self.steps += 1
        self.is_laid_out = False

    def reset_optimizer(self) -> None:
        self.steps = 0
        for moment in self._moments.values():
            moment.zero_()

    def local_state(self) -> dict[str, Tensor]:
        """This rank's buffers, with the gradient if one is pending."""
        gradient = self.flat.gradients
        pending = {"gradient": gradient} if self.passes and gradient is not None else {}
        return {"values": self.flat.values, **self._moments, **pending, **self._saved}

    def discard_gradient(self) -> None:
        self.passes, self.computed_tokens, self.sums, self.batch = 0, 0, {}, ()
        self.flat.clear_gradients()

    def copy_from(self, other: "AdapterState", weight: float = 1.0) -> None:
        """Move the values `weight` of the way to those of another adapter with the same spec. The moments stay."""
        if weight == 1:
            self.flat.values.copy_(other.flat.values)
        else:
            self.flat.values.lerp_(other.flat.values, weight)
        for name, matrix in self._saved.items():
            matrix.copy_(other._saved[name])
        self.is_laid_out = False

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors on the CPU, layer by layer. All ranks must exhaust this; only rank 0 gets any."""
        return chain(self.flat.gather(self._buffers(moments=False)), self._gather_saved())

    def table_tensors(self) -> dict[str, Tensor]:
        """Those of `tensors` that are for the embedding and the head."""
        names = dict.fromkeys(name for site in self.spec.tables for name in site.shapes())
        return dict(chain(self.flat.gather(self._buffers(moments=False), names), self._gather_saved()))

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what `tensors` does, each followed by Adam's `<name>.exp_avg` and `<name>.exp_avg_sq`."""
        return chain(self.flat.gather(self._buffers(moments=True)), self._gather_saved())

    def fill(self, tensors: NamedTensors, moments: bool) -> set[str]:
        """Load whole tensors, which every rank supplies, and return the names of those that are missing."""
        self.is_laid_out = False
        missing = set(self.spec.saved_shapes())

        def trained() -> NamedTensors:
            for name, tensor in tensors:
                if name not in missing:
                    yield name, tensor
                elif name in self._saved:
                    self._saved[name].copy_(tensor[:])
                missing.discard(name)

        return self.flat.scatter(trained(), self._buffers(moments)) | missing

    def _gather_saved(self) -> Iterator[tuple[str, Tensor]]:
        for name, shape in self.spec.saved_shapes().items():
            shards = [Shard(name, (ALL,), self._saved[name])] if self._sends_saved and name in self._saved else []
            yield from gather_whole(shards, {name: shape}, self.flat.world, torch.device("cpu")).items()

    def _buffers(self, moments: bool) -> dict[str, Tensor]:
        return {"": self.flat.values} | {f".{name}": moment for name, moment in self._moments.items() if moments}


@torch.no_grad()
def merged_shards(linears: Iterable[LoraLinear], adapter: AdapterState, everything: bool) -> Iterator[Shard]:
    """Yield the merged shards of the adapted weights, or of all. Only one of a shard's holders yields it."""
    for linear in linears:
        split = linear.split
        if not is_first(split.holders(split.along or "rows")):
            continue
        for projection, weight in linear.weights():
            site = adapter.spec.sites.get(projection.module)
            for local_index, global_index in split.row_pieces(projection) if site or everything else ():
                part, index = weight[local_index], (global_index, linear.columns)
                merged = _merged(site, part, adapter, split, local_index, index) if site else part
                yield Shard(f"{projection.module}.weight", index, merged)


def _merged(
    site: Site, weight: Tensor, adapter: AdapterState, split: Split, local_index: slice, index: tuple[slice, slice]
) -> Tensor:
    flat, (row, column) = adapter.flat, (part.start for part in index)
    a, b = flat.local(flat.values, site.a_name), flat.local(flat.values, site.b_name)[local_index]
    magnitude = flat.local(flat.values, site.magnitude_name)[local_index] if adapter.spec.dora else None
    if magnitude is None or weight.shape[1] == site.projection.in_features:
        return merge_block(site, weight, a, b, magnitude, row=row, column=column)
    # DoRA normalises whole rows, and other tensor ranks hold the rest of these.
    exact = torch.addmm(weight.float(), b, a, alpha=site.scale)
    exact *= (magnitude / split.sum_over_columns(exact.square().sum(dim=1)).sqrt())[:, None]
    return round_stochastically(exact, weight.dtype, f"{site.projection.module}.weight", row, column)
