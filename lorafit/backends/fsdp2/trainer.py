"""The Trainer for any causal language model of transformers.

`fully_shard` shards the frozen base over the data-parallel ranks. Adapters stay outside it, in the flat buffers that
every backend has, so they are made after the base is loaded and are the same at every world size.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lorafit.backends.activations import HostOffload
from lorafit.backends.fsdp2.layers import Meshes, ShardedExperts, ShardedLinear, fill
from lorafit.backends.fsdp2.model import decoder_layers, empty_model, replace_layers, why_not_packed
from lorafit.backends.fsdp2.scorer import LogprobModel
from lorafit.backends.host_copy import Holders
from lorafit.backends.image_inputs import features_in, token_types
from lorafit.backends.lora import LoraLinear
from lorafit.backends.protocol import DevicePack
from lorafit.backends.tables import TablePlaces
from lorafit.backends.trainer import Finish, RankInfo, Trainer
from lorafit.config.engine import RecomputeConfig
from lorafit.data.tokens import feature_runs
from lorafit.kernels.block_attention import find_blocks
from lorafit.kernels.compile import compiled
from lorafit.kernels.logprobs import Scoring
from lorafit.models.files import model_folder
from lorafit.models.sources import Sources
from lorafit.models.vocabulary import needed_rows
from lorafit.models.weights import Weights, base_tensors
from lorafit.plan.layout import Layout
from lorafit.plan.plan import Plan
from lorafit.world import World

log = logging.getLogger(__name__)


class FSDP2Trainer(Trainer):
    def __init__(self, plan: Plan, world: World, weights: Weights | None = None) -> None:
        settings, meshes = plan.settings, _meshes(plan.layout, world.device)
        folder = model_folder(settings.model.path, settings.model.revision)
        dtype, rows = getattr(torch, plan.dtype), needed_rows(settings.model)
        model = empty_model(folder, dtype, settings.model.trust_remote_code, rows=rows)
        sources = Sources(model, weights or base_tensors(folder), model.added_rows)
        self._layers = decoder_layers(model)
        packed = settings.data.packing and _can_pack(model)
        ours = replace_layers(model, sources, meshes, settings.model.quantize)

        self.scorer = LogprobModel(model, packed, meshes.tensor)
        if plan.compile:
            _compile(self._layers.values(), meshes)
        self.recompute = Recompute(list(self._layers.values()), plan.recompute, world.device)
        if meshes.data:
            scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
            for module in (*self._layers.values(), self.scorer):
                fully_shard(module, mesh=meshes.data, ignored_params=scalars)
        _load(model, ours, sources, world.device)

        data_rank, tensor_rank = divmod(world.rank, plan.layout.tensor)
        places = TablePlaces(holders=tuple(mesh.get_group() for mesh in (meshes.tensor, meshes.data) if mesh))
        rank = RankInfo(data_rank, reports=tensor_rank == 0, dropout_stream=data_rank, tables=places)
        linears = [part for module in ours if ours[module] for part in module.modules() if isinstance(part, LoraLinear)]
        super().__init__(plan, world, self.scorer, linears, [*chain.from_iterable(ours.values())], sources.tables, rank)
        self.packing = packed

    def run_packs(self, packs: list[DevicePack], finish: Finish, scoring: Scoring) -> None:
        for pack in packs:
            with self._showing_images(pack) as inputs, self.recompute.forward_context():
                scores = self.scorer(pack, inputs, scoring, self.softmax, self.active)
            loss = finish(pack, scores)
            if torch.is_grad_enabled():
                loss.backward()

    @contextmanager
    def _showing_images(self, pack: DevicePack) -> Iterator[dict[str, Any]]:
        """In this context the model sees the pack's images. It yields further keywords for the forward pass."""
        if (features := self.image_features(pack)) is None:
            yield {}
            return
        vision, host = self.images.vision, pack.host
        inputs: dict[str, Any] = {"position_ids": pack.positions.expand(3, -1)[:, None]} if vision.has_grid else {}
        if not self.packing:
            inputs |= token_types(vision, pack.tokens[None], features)
        elif vision.bidirectional:
            rows = [rows for span in host.images for rows in feature_runs(host.tokens, span, vision.token_id)]
            inputs |= {"blocks": find_blocks(host.runs, rows, self.world.device), "blocks_in": vision.bidirectional}
        with features_in(self.scorer.model, features):
            yield inputs

    @contextmanager
    def readable(self, linears: Sequence[LoraLinear]) -> Iterator[None]:
        layer = next(layer for layer in self._layers.values() if linears[0] in layer.modules())
        with self._resident([layer]):
            if not isinstance(layer, FSDPModule):
                yield
                return
            layer.unshard()
            try:
                yield
            finally:
                layer.reshard()

    def frozen_tensors(self) -> dict[Holders, list[Tensor]]:
        for module in (*self._layers.values(), self.scorer):
            if isinstance(module, FSDPModule):  # its first gathering moves each uneven shard into a padded one
                module.unshard()
                module.reshard()
        return super().frozen_tensors()

    def layers(self) -> dict[str, nn.Module]:
        return self._layers

    @contextmanager
    def base_offloaded(self) -> Iterator[None]:
        if isinstance(self.scorer, FSDPModule):
            self.scorer.reshard()  # the embedding and the head stay gathered after a pass with no backward
        with super().base_offloaded():
            yield


def _meshes(layout: Layout, device: torch.device) -> Meshes:
    if layout.ranks == 1:
        return Meshes(device)
    mesh = init_device_mesh(device.type, (layout.data, layout.tensor), mesh_dim_names=("data", "tensor"))
    return Meshes(device, mesh["data"] if layout.data > 1 else None, mesh["tensor"] if layout.tensor > 1 else None)


def _can_pack(model: PreTrainedModel) -> bool:
    if reason := why_not_packed(model):
        log.warning("data.packing: %s runs one example at a time, as %s.", model.config.model_type, reason)
    return reason is None


def _compile(layers: Iterable[nn.Module], meshes: Meshes) -> None:
    """Compile the parts that are alike in every family and hold no collective."""
    wanted = ("layernorm",) if meshes.tensor else ("layernorm", "mlp")
    for part in (part for layer in layers for part, name in parts(layer) if name in wanted):
        part.forward = compiled(part.forward, tokens=1)


@torch.no_grad()
def _load(
    model: PreTrainedModel, ours: Iterable[ShardedLinear | ShardedExperts], sources: Sources, device: torch.device
) -> None:
    """Give this rank's shards memory, and read only those."""
    for parameter in model.parameters():
        # The swap is in place, so that tied weights stay one.
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty_like(parameter, device=device), False))
    model.to(device)
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in _persistent_tensors(model):
        names[tensor].append(name)
    for module in ours:
        module.load(sources, device)
        for parameter in module.parameters():
            del names[parameter]
    for tensor, tied in names.items():
        fill(tensor, sources[next((name for name in tied if name in sources), tied[0])])


def _persistent_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    saved = model.state_dict().keys()
    yield from model.named_parameters(remove_duplicate=False)
    yield from ((name, buffer) for name, buffer in model.named_buffers() if name in saved)


class Recompute:
    """Applies the `recompute` keys. It is not re-entrant, so adapters get a gradient even if the input needs none."""

    def __init__(self, layers: list[nn.Module], settings: RecomputeConfig, device: torch.device) -> None:
        self.offload = HostOffload(device) if settings.offload else None
        self._entering: int | None = None
        chosen = []
        if settings.granularity == "full":
            chosen = layers[: settings.num_layers] if settings.method == "block" else layers
        elif settings.granularity == "selective":
            chosen = list({part for layer in layers for part, name in parts(layer) if name in (settings.modules or ())})
        for module in chosen:
            module.forward = self._recomputed(module.forward)

    def forward_context(self) -> AbstractContextManager[None]:
        if self.offload is None:
            return nullcontext()
        return self.offload.offload_saved(lambda saved: saved.data_ptr() == self._entering)

    def _recomputed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            hidden: Tensor = args[0] if args else kwargs["hidden_states"]
            self._entering = hidden.data_ptr()
            try:
                return checkpoint(forward, *args, use_reentrant=False, **kwargs)
            finally:
                self._entering = None

        return run


def parts(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield a layer's parts under Megatron's names. If transformers has no module as small, its parent serves."""
    for child in layer.children():
        kind = type(child).__name__
        if hasattr(child, "experts"):
            yield child, "moe"
            yield child.get_submodule("experts"), "moe_act"
            shared = (part for name, part in child.named_children() if name in ("shared_expert", "shared_experts"))
            yield from ((part, "shared_experts") for part in shared)
        elif kind.endswith("Experts"):  # Gemma 4's lie in the layer itself
            yield from ((child, name) for name in ("moe", "moe_act"))
        elif kind.endswith(("Attention", "GatedDeltaNet")):
            yield child, "core_attn"
        elif kind.endswith("Norm"):
            yield child, "layernorm"
        elif kind.endswith("MLP"):
            yield child, "mlp"
