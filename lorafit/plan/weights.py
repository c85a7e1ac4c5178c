"""What a rank holds for the whole run: its part of the frozen base, and of the adapter with its optimizer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from lorafit.adapters.spec import AdapterSpec
from lorafit.kernels import choice
from lorafit.models.families.spec import LayerSpec, ModelShape, Stack
from lorafit.plan.layout import Layout
from lorafit.plan.plan import Plan

TRAINED_BYTES = 16  # an adapter's value, its gradient and Adam's two moments, in fp32
FROZEN_BYTES = 4
INDEX_BYTES = 8
QUANTIZED_BYTES = {"nf4": 0.5 + 4 / 64, "fp8": 2}  # NF4 has a scale for 64 values; FP8 also keeps the transpose
GATHERED_LAYERS = 3  # fsdp2: the layer in use, the next one, and the buffer that it arrives in
EXPERT_BYTES = {"nf4": QUANTIZED_BYTES["nf4"], "mxfp4": 0.5 + 1 / 32}


@dataclass(frozen=True)
class Product:
    """This rank's part of a matrix product."""

    rows: int
    columns: int
    rank: int  # 0 without an adapter
    stacked_rank: int  # the ranks of all its A's, added up
    experts: int  # how many of this rank's routed experts have one like it; 0 outside them

    @property
    def copies(self) -> int:
        return self.experts or 1


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    products: dict[str, Product]  # by the names of the spec's stacks


@dataclass(frozen=True)
class _Model:
    """A key to the cache of layers. An adapter has up to 50,000 sites, so it is compared by identity."""

    shape: ModelShape
    spec: AdapterSpec | None
    rank: int  # every projection gets this rank where there is no spec

    def _key(self) -> tuple[int, int, int]:
        return id(self.shape), id(self.spec), self.rank

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Model) and other._key() == self._key()


def stage_products(plan: Plan, shape: ModelShape) -> Iterator[list[Layer]]:
    layout, start = plan.layout, 0
    split = Layout(tensor=layout.tensor, expert=layout.expert)  # all that a layer's products depend on
    layers = _layers(_Model(shape, plan.spec, plan.settings.lora.rank), split)
    for count in layout.stage_layers(shape.layers):
        yield list(layers[start : start + count])
        start += count


def _runs(layers: Iterable[Layer]) -> Iterator[tuple[Layer, int]]:
    """Each run of equal layers, with its length. Counting by runs keeps the search for a layout quick."""
    return ((layer, len(list(alike))) for layer, alike in groupby(layers))


def base_bytes(plan: Plan, shape: ModelShape, layers: Sequence[Layer], stage: int) -> tuple[float, float]:
    """What the rank always holds, and what fsdp2 gathers beside it during a step."""
    layout = plan.layout
    sizes = [size for layer, count in _runs(layers) for size in [_layer_bytes(plan, shape, layer)] * count]
    tables = (stage == 0) + (stage == layout.pipeline - 1) - (shape.tied and layout.pipeline == 1)
    vocabulary = tables * shape.vocab * shape.hidden * plan.value_bytes
    if plan.settings.backend == "megatron":
        return sum(sizes) + vocabulary / layout.tensor, 0
    gathered = vocabulary + GATHERED_LAYERS * max(sizes) if layout.data > 1 else 0
    return (sum(sizes) + vocabulary) / layout.data, gathered


def host_copy_bytes(plan: Plan, shape: ModelShape, stage: int, ranks: int) -> float:
    """The host memory that this many neighbouring ranks of a pipeline stage need to offload their base.

    On Megatron, ranks that hold the same products share one copy of them. Each keeps its own norms and routers.
    """
    layout, layers = plan.layout, list(stage_products(plan, shape))[stage]
    held = base_bytes(plan, shape, layers, stage)[0]
    if plan.settings.backend != "megatron":
        return ranks * held
    own = routed = 0.0
    for layer, count in _runs(layers):
        own += count * _small_tensor_bytes(plan, shape, layer)
        routed += count * sum(_product_bytes(plan, product) for product in layer.products.values() if product.experts)
    dense_parts, routed_parts = min(ranks, layout.tensor), min(ranks, layout.expert * layout.expert_tensor)
    return ranks * own + routed_parts * routed + dense_parts * (held - own - routed)


def adapter_bytes(plan: Plan, layers: Sequence[Layer], stage: int) -> float:
    """The trained adapters, and the reference if that is a frozen adapter and not the base."""
    settings = plan.settings
    holds_reference = settings.usage.has_reference and (settings.lora.from_adapter or settings.model.new_tokens)
    frozen = one_adapter_bytes(plan, layers, stage, trained=False) if holds_reference else 0
    return settings.usage.adapters * one_adapter_bytes(plan, layers, stage, trained=True) + frozen


def one_adapter_bytes(plan: Plan, layers: Sequence[Layer], stage: int, trained: bool) -> float:
    """This includes the working copy that the kernels read, in the base's dtype, or for the tables in fp32."""
    parameter_bytes, total = TRAINED_BYTES if trained else FROZEN_BYTES, 0
    sites = [s for s in plan.table_sites if s.is_changed and stage == (plan.layout.pipeline - 1) * s.table.is_head]
    values = sum(map(math.prod, {name: shape for site in sites for name, shape in site.shapes().items()}.values()))
    total += values * (parameter_bytes + FROZEN_BYTES)
    total += sum(s.table.rows * (INDEX_BYTES + s.is_saved * s.table.hidden * plan.value_bytes) for s in sites)
    for layer, count in _runs(layers):
        products = layer.products.values()
        working = sum(p.copies * (p.rows + p.columns) * working_rank(plan, p) for p in products)
        total += count * (parameter_bytes * adapter_parameters(products) + working * plan.value_bytes)
    return total


def working_rank(plan: Plan, product: Product) -> int:
    """The stacked rank, padded as the kernels want it."""
    return choice.padded_rank(product.stacked_rank, in_spare=bool(plan.gpu and spare_rank(plan, product)))


def spare_rank(plan: Plan, product: Product) -> int:
    """Count the spare rows or columns that the weight has for the adapter."""
    is_plain = plan.settings.backend == "megatron" and not (product.experts or plan.settings.model.quantize)
    return choice.spare_rank(product.rows, product.columns, product.stacked_rank) if is_plain else 0


def adapter_parameters(products: Iterable[Product]) -> int:
    return sum(p.copies * (p.stacked_rank * p.columns + p.rows * p.rank) for p in products)


def parameter_count(shape: ModelShape, tokens: float = math.inf) -> float:
    """The model's parameters, less norms, biases, routers and the experts that so many tokens do not choose."""
    vocabulary, dense, routed = shape.parameter_counts
    return vocabulary + dense + (routed * shape.experts.chosen_share(tokens) if shape.experts else 0)


@lru_cache(maxsize=64)
def _layers(model: _Model, layout: Layout) -> list[Layer]:
    """Equal layers are one object, which makes them quick to compare."""
    layers: list[Layer] = []
    for number, spec in enumerate(model.shape.specs):
        stacks = spec.stacks(model.shape.hidden)
        layer = Layer(spec, {name: _product(model, layout, number, stack) for name, stack in stacks.items()})
        layers.append(layers[layers.index(layer)] if layer in layers else layer)
    return layers


def _product(model: _Model, layout: Layout, layer: int, spec: Stack) -> Product:
    shape, stack = model.shape, model.shape.stack_projections(layer, spec)
    parts = layout.expert_tensor if spec.is_expert else layout.tensor
    rows = sum(spec.outputs.values()) // (parts if spec.along == "rows" else 1)
    columns = spec.inputs // (parts if spec.along == "columns" else 1)
    experts = shape.experts.count // layout.expert if shape.experts and spec.is_expert else 0
    if model.spec is None:  # the targets are known only once the model is built, so count them all
        return Product(rows, columns, model.rank, model.rank * len(stack), experts)
    sites = [site for projection in stack if (site := model.spec.sites.get(projection.module))]
    ranks = {site.a_owner: site.rank for site in sites}.values()
    return Product(rows, columns, max(ranks, default=0), sum(ranks), experts)


def _layer_bytes(plan: Plan, shape: ModelShape, layer: Layer) -> float:
    return sum(_product_bytes(plan, p) for p in layer.products.values()) + _small_tensor_bytes(plan, shape, layer)


def _small_tensor_bytes(plan: Plan, shape: ModelShape, layer: Layer) -> float:
    return sum(map(math.prod, layer.spec.tensors(shape.hidden).values())) * plan.value_bytes


def _product_bytes(plan: Plan, product: Product) -> float:
    values, quantize = product.copies * product.rows * product.columns, plan.settings.model.quantize
    if product.experts:
        return values * (EXPERT_BYTES[plan.expert_form] if plan.expert_form else plan.value_bytes)
    if quantize:
        return values * QUANTIZED_BYTES[quantize]
    return (values + spare_rank(plan, product) * max(product.rows, product.columns)) * plan.value_bytes
