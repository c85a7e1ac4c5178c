"""What a rank holds for the whole run: its part of the frozen base, and of the adapter with its optimizer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lorafit.config.schema import Config
from lorafit.kernels.choice import RANK_MULTIPLE, SPARE_MULTIPLE
from lorafit.models.families.spec import LayerSpec, ModelShape, Stack
from lorafit.plan.plan import Plan

TRAINED_BYTES = 16  # an adapter's value, its gradient and Adam's two moments, in fp32
FROZEN_BYTES = 4
QUANTIZED_BYTES = {"nf4": 0.5 + 4 / 64, "fp8": 2}  # NF4 has a scale for 64 values; FP8 also keeps the transpose
GATHERED_LAYERS = 3  # fsdp2: the layer in use, the next one, and the buffer that it arrives in
EXPERT_BYTES = {"nf4": QUANTIZED_BYTES["nf4"], "mxfp4": 0.5 + 1 / 32}


@dataclass(frozen=True)
class Product:
    """This rank's part of a matrix product."""

    rows: int
    columns: int
    rank: int  # 0 without an adapter
    stacked_rank: int  # of all its A's together
    experts: int  # how many of this rank's routed experts have one like it; 0 outside them

    @property
    def copies(self) -> int:
        return self.experts or 1


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    products: dict[str, Product]  # by the names of the spec's stacks


def stage_products(plan: Plan, shape: ModelShape) -> Iterator[list[Layer]]:
    start = 0
    for count in plan.layout.stage_layers(shape.layers):
        yield [_layer(plan, shape, layer) for layer in range(start, start + count)]
        start += count


def base_bytes(plan: Plan, shape: ModelShape, layers: Sequence[Layer], stage: int) -> tuple[float, float]:
    """What the rank always holds, and what fsdp2 gathers beside it during a step."""
    layout = plan.layout
    sizes = [_layer_bytes(plan, shape, layer) for layer in layers]
    tables = (stage == 0) + (stage == layout.pipeline - 1) - (shape.tied and layout.pipeline == 1)
    vocabulary = tables * shape.vocab * shape.hidden * plan.value_bytes
    if plan.config.backend == "megatron":
        return sum(sizes) + vocabulary / layout.tensor, 0
    gathered = vocabulary + GATHERED_LAYERS * max(sizes) if layout.data > 1 else 0
    return (sum(sizes) + vocabulary) / layout.data, gathered


def adapter_bytes(plan: Plan, layers: Sequence[Layer]) -> float:
    """The trained one, and any frozen reference."""
    frozen = one_adapter_bytes(plan, layers, FROZEN_BYTES) if _has_frozen_reference(plan.config) else 0
    return one_adapter_bytes(plan, layers, TRAINED_BYTES) + frozen


def one_adapter_bytes(plan: Plan, layers: Sequence[Layer], parameter_bytes: int) -> float:
    """With the working copy that the kernels read, in the base's dtype."""
    products = [product for layer in layers for product in layer.products.values()]
    working = sum(p.copies * (p.rows + p.columns) * working_rank(plan, p) for p in products)
    return parameter_bytes * adapter_parameters(products) + working * plan.value_bytes


def _has_frozen_reference(config: Config) -> bool:
    """A run that continues an adapter is held to that, where another is held to the base."""
    has_reference = config.task == "dpo" or config.grpo.kl_coef > 0
    return has_reference and config.lora.from_adapter is not None


def working_rank(plan: Plan, product: Product) -> int:
    """The stacked rank, padded as the kernels want it."""
    multiple = SPARE_MULTIPLE if plan.gpu and _has_spare(plan, product) else RANK_MULTIPLE
    return math.ceil(product.stacked_rank / multiple) * multiple


def _has_spare(plan: Plan, product: Product) -> bool:
    """Whether the weight is stored with spare rows or columns for the adapter."""
    is_plain = not (product.experts or plan.config.model.quantize)
    return is_plain and plan.config.backend == "megatron" and product.rows != product.columns


def adapter_parameters(products: Iterable[Product]) -> int:
    return sum(p.copies * (p.stacked_rank * p.columns + p.rows * p.rank) for p in products)


def parameter_count(shape: ModelShape, tokens: float = math.inf) -> float:
    """Of the whole model, without norms, biases and routers; or with only the experts that so many tokens choose."""
    count = (2.0 - shape.tied) * shape.vocab * shape.hidden
    experts = shape.experts
    chosen = experts.count * (1 - (1 - experts.per_token / experts.count) ** tokens) if experts else 0
    for layer in range(shape.layers):
        for projection in shape.layer_projections(layer, experts=1):
            count += (chosen if projection.is_expert else 1) * projection.in_features * projection.out_features
    return count


def _layer(plan: Plan, shape: ModelShape, layer: int) -> Layer:
    spec = shape.specs[layer]
    return Layer(spec, {name: _product(plan, shape, layer, each) for name, each in spec.stacks(shape.hidden).items()})


def _product(plan: Plan, shape: ModelShape, layer: int, spec: Stack) -> Product:
    layout, stack = plan.layout, shape.stack_projections(layer, spec)
    parts = layout.expert_tensor if spec.is_expert else layout.tensor
    rows = sum(spec.outputs.values()) // (parts if spec.along == "rows" else 1)
    columns = spec.inputs // (parts if spec.along == "columns" else 1)
    experts = shape.experts.count // layout.expert if shape.experts and spec.is_expert else 0
    if plan.spec is None:  # the targets are known only once the model is built, so count them all
        return Product(rows, columns, plan.config.lora.rank, plan.config.lora.rank * len(stack), experts)
    sites = [site for projection in stack if (site := plan.spec.sites.get(projection.module))]
    rank = sites[0].rank if sites else 0
    return Product(rows, columns, rank, rank * len({site.a_owner for site in sites}), experts)


def _layer_bytes(plan: Plan, shape: ModelShape, layer: Layer) -> float:
    others = sum(map(math.prod, layer.spec.tensors(shape.hidden).values()))
    return sum(_product_bytes(plan, p) for p in layer.products.values()) + others * plan.value_bytes


def _product_bytes(plan: Plan, product: Product) -> float:
    values, quantize = product.copies * product.rows * product.columns, plan.config.model.quantize
    if product.experts:
        return values * (EXPERT_BYTES[plan.expert_form] if plan.expert_form else plan.value_bytes)
    if quantize:
        return values * QUANTIZED_BYTES[quantize]
    if _has_spare(plan, product):
        spare = math.ceil(product.stacked_rank / SPARE_MULTIPLE) * SPARE_MULTIPLE
        values += spare * max(product.rows, product.columns)
    return values * plan.value_bytes
