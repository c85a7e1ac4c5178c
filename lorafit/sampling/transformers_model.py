"""A base model in transformers, on which each row of a batch may have its own adapter.

The sampler and `lorafit chat` both use it.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import AutoConfig
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from lorafit.adapters.merge import merge_block
from lorafit.adapters.spec import AdapterSpec, Projection, Site, TableSite
from lorafit.backends.build import nf4_projections
from lorafit.backends.frozen import Nf4Weight
from lorafit.backends.tables import embedding_scale
from lorafit.config.engine import ModelConfig
from lorafit.errors import InputError
from lorafit.kernels import nf4
from lorafit.models.files import read_config
from lorafit.models.sources import Sources, grow_config, model_class
from lorafit.models.vocabulary import needed_rows
from lorafit.models.weights import GrownTensor, base_tensors, expert_view, is_quantized, stack_name
from lorafit.plan.gpus import GIB

type Tensors = Iterable[tuple[str, Tensor]]
type Update = Callable[[Tensor, Tensor], Tensor]  # from a layer's input and output to its adapted output

NF4_BYTES = 0.5 + 4 / nf4.BLOCK
USABLE = 0.9  # the share of memory that weights may take; the rest is for the adapter and the KV cache


@dataclass(eq=False)
class LoadedAdapter:
    """An adapter that is ready to be used. One with experts shares a batch with no other."""

    updates: dict[str, Update] = field(default_factory=dict)  # by transformers' name for the layer
    experts: list[tuple[Site, Tensor, Tensor]] = field(default_factory=list)  # each with its A and B


class TransformersModel:
    """It starts on the CPU. FP8 and MXFP4 weights are expanded, so that an adapter can be added to them."""

    def __init__(self, folder: Path, dtype: torch.dtype, model: ModelConfig) -> None:
        with _without_bars():
            self.module = _load(folder, dtype, model.trust_remote_code).requires_grad_(False)
        sources = Sources(self.module, base_tensors(folder))
        self._names, self._tables = _model_names(self.module, sources), sources.tables
        if (rows := needed_rows(model)) > self._tables[0].rows:
            self._grow(rows)
        self._projections: dict[str, Projection] = {}  # all that were loaded so far, by the name of the weight
        self._hooks: dict[str, RemovableHandle] = {}
        self._in_use: dict[LoadedAdapter, Tensor | None] = {}  # each adapter's rows of the batch; None is all of them
        self._merged: LoadedAdapter | None = None  # its experts are merged into the model's
        self._base_experts: dict[str, Tensor] = {}  # on the host, meanwhile

    def load_adapter(self, spec: AdapterSpec, adapter: Tensors) -> LoadedAdapter:
        """It changes nothing in the model, which another thread may be running."""
        tensors, loaded = dict(adapter), LoadedAdapter()
        for site in spec.sites.values():
            a, b = tensors[site.a_name], tensors[site.b_name]
            if site.projection.is_expert:  # transformers has no module for one expert, on which to hook
                loaded.experts.append((site, a, b))
            else:
                name = self.layer_name(site.projection)
                layer = self.module.get_submodule(name)
                loaded.updates[name] = _adding(layer, site, a, b, tensors.get(site.magnitude_name))
        names = {layer: name for name, layer in self.module.named_modules()} if spec.tables else {}
        for each, layer in zip(spec.tables, self._table_layers, strict=False):
            if each.is_changed:
                loaded.updates[names[layer]] = _changing_table(layer, each, tensors)
        return loaded

    def use(self, adapters: Sequence[LoadedAdapter], for_good: bool = False) -> None:
        """Give each row of the next batches its adapter. With `for_good`, no copy of the base's experts is kept."""
        rows: dict[LoadedAdapter, list[int]] = {}
        for row, adapter in enumerate(adapters):
            rows.setdefault(adapter, []).append(row)
        for adapter in rows.keys() - self._in_use.keys():
            for name in adapter.updates.keys() - self._hooks.keys():
                # On the embedding, it comes before the hook that puts images' features in place.
                layer, adapt = self.module.get_submodule(name), partial(self._adapt, name)
                self._hooks[name] = layer.register_forward_hook(adapt, prepend=True)
        if (with_experts := next((each for each in rows if each.experts), None)) is not self._merged:
            self._merge_experts(with_experts, for_good)
        device = self.module.device
        self._in_use = {each: torch.tensor(own, device=device) if len(rows) > 1 else None for each, own in rows.items()}

    def attach(self, spec: AdapterSpec, adapter: Tensors, for_good: bool = False) -> None:
        """Use this one adapter on every row."""
        self.use([self.load_adapter(spec, adapter)], for_good)

    def detach(self) -> None:
        """Go back to the base. If Ctrl-C interrupts this, it can be called again."""
        self.use([])

    def _adapt(self, name: str, _layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        for adapter, rows in self._in_use.items():
            if update := adapter.updates.get(name):
                if rows is None:
                    return update(inputs[0], output)
                output[rows] = update(inputs[0][rows], output[rows])
        return output

    def _merge_experts(self, adapter: LoadedAdapter | None, for_good: bool) -> None:
        for name, weights in self._base_experts.items():
            self.module.get_parameter(name).copy_(weights)
        self._base_experts, self._merged = {}, adapter
        for site, a, b in adapter.experts if adapter else ():
            name = self._stack(site.projection)
            if not for_good and name not in self._base_experts:
                self._base_experts[name] = self.module.get_parameter(name).to("cpu", copy=True)
            weight = self.weight(site.projection)
            weight.copy_(merge_block(site, weight, a, b))

    def load_weights(self, projections: Iterable[Projection], weights: Tensors) -> None:
        """Overwrite weights by their names in the checkpoint. Projections of earlier calls are remembered."""
        self._projections |= {f"{projection.module}.weight": projection for projection in projections}
        for name, tensor in weights:
            self._own_weight(name).copy_(tensor)

    def _own_weight(self, name: str) -> Tensor:
        """A head that is sent weights of its own is no longer tied to the embedding."""
        if projection := self._projections.get(name):
            return self.weight(projection)
        embedding, head = self._table_layers
        if not self._tables[1].holds(name):
            return embedding.weight if self._tables[0].holds(name) else self.module.get_parameter(self._names[name])
        if head.weight is embedding.weight:
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        return head.weight

    @property
    def _table_layers(self) -> tuple[Any, Any]:
        return self.module.get_input_embeddings(), self.module.get_output_embeddings()

    def _grow(self, rows: int) -> None:
        """Add the rows that the trainer adds."""
        for parameter in {parameter for layer in self._table_layers for parameter in layer.parameters()}:
            parameter.data = GrownTensor(parameter.data, rows)[:]
        grow_config(self.module.config, rows)

    def weight(self, projection: Projection) -> Tensor:
        """Returns a view of shape [out, in]."""
        if not projection.is_expert:
            return self.module.get_submodule(self.layer_name(projection)).weight
        stack = self.module.get_parameter(self._stack(projection))
        return expert_view(stack, projection.module, projection.interleaved)

    def layer_name(self, projection: Projection) -> str:
        """Returns transformers' name for a projection that is not an expert's."""
        return self._names[f"{projection.module}.weight"].removesuffix(".weight")

    def _stack(self, projection: Projection) -> str:
        """Names the model's parameter that holds this expert's weight."""
        return self._names.get(f"{projection.module}.weight") or self._names[stack_name(projection.module)]


@contextmanager
def _without_bars() -> Iterator[None]:
    before = set_tqdm_hook(lambda _bar, arguments, _options: EmptyTqdm(*arguments))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _load(folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    settings = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not read_config(str(folder)).get("quantization_config"):
        return model_class(config).from_pretrained(folder, **settings)
    # The trainer's code expands the weights, since transformers refuses an FP8 weight that is not whole blocks.
    del config.quantization_config
    weights = {name: each[:].to(dtype) if is_quantized(each) else each[:] for name, each in base_tensors(folder)}
    with torch.device("meta"):  # the auto class picks the model's, but takes weights only from files
        empty = model_class(config).from_config(config, **settings)
    return type(empty).from_pretrained(None, config=empty.config, state_dict=weights, dtype=dtype)


def _adding(layer: Any, site: Site, a: Tensor, b: Tensor, magnitude: Tensor | None) -> Update:
    """Returns what adds the LoRA update to the layer's output. DoRA's `magnitude` rescales all but the bias."""
    weight, stretch, bias = layer.weight, None, 0 if layer.bias is None else layer.bias
    if magnitude is not None:
        norms = merge_block(site, weight.float(), a, b).norm(dim=1)
        stretch = magnitude.to(norms) / norms
    a, b = a.to(weight), b.to(weight)

    def update(x: Tensor, output: Tensor) -> Tensor:
        output.add_(x @ a.T @ b.T, alpha=site.scale)
        return output if stretch is None else output.sub_(bias).mul_(stretch).add_(bias)

    return update


def _changing_table(layer: Any, site: TableSite, tensors: dict[str, Tensor]) -> Update:
    """Returns what turns the output of the base's embedding or head into the adapter's."""
    weight, tokens = layer.weight, torch.tensor(site.tokens, dtype=torch.int64, device=layer.weight.device)
    names = site.a_name, site.b_name, site.rows_name, site.saved_name
    a, b, rows, saved = (tensors.get(name, weight[:0]).to(weight) for name in names)
    scale = embedding_scale(layer)

    def embed(ids: Tensor, output: Tensor) -> Tensor:
        change = b[ids] @ a * site.scale if site.rank else 0
        change = change + (ids[..., None] == tokens).to(rows) @ rows if site.tokens else change
        return (saved[ids] * scale if site.is_saved else output) + change * scale

    def head(x: Tensor, output: Tensor) -> Tensor:
        output = torch.nn.functional.linear(x, saved, layer.bias) if site.is_saved else output
        output = output.add_(x @ a.T @ b.T, alpha=site.scale) if site.rank else output
        return output.index_add_(-1, tokens, x @ rows.T) if site.tokens else output

    return head if site.table.is_head else embed


def _model_names(model: Any, sources: Sources) -> dict[str, str]:
    """Maps each of the checkpoint's tensors to the model's parameter that holds it."""
    names = {f"{sources.module_name(module)}.weight": f"{module}.weight" for module, _ in model.named_modules()}
    stacks = {key: name for name, key in sources.renamed.items() if ".experts." in key}
    return stacks | names | {key: name for name, parts in sources.converted.items() for key, _ in parts}


class Nf4Linear(Nf4Weight):
    """The trainer's frozen weight, in the place of an nn.Linear. It is quantised on `device`."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        rows, columns = layer.weight.shape
        super().__init__(rows, slice(0, columns), columns, layer.weight.dtype, device)
        self.load(slice(0, rows), layer.weight)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        return self.dense()

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


def load_standalone(model: ModelConfig, folder: Path) -> TransformersModel:
    gpus = [USABLE * torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    has_bf16 = bool(gpus) and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = getattr(torch, model.dtype if model.dtype != "auto" else "bfloat16" if has_bf16 else "float32")
    quantized = nf4_projections(model, folder)
    size = _size(folder, dtype, quantized)
    room = sum(gpus) or USABLE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > room:
        advice = " model.dtype=bfloat16 halves that." if dtype == torch.float32 else ""
        raise InputError(
            f"{model.path} takes {size / GIB:.1f} GiB, and there is room for {room / GIB:.1f} "
            f"{'on the GPUs' if gpus else 'in memory'}.{advice}"
        )
    loaded, device = TransformersModel(folder, dtype, model), torch.device("cuda" if gpus else "cpu")
    for projection in quantized:
        if projection.is_expert:  # transformers runs a layer's experts from one plain tensor
            weight = loaded.weight(projection)
            weight.copy_(nf4.rounded(weight.to(device)))
        else:
            name = loaded.layer_name(projection)
            loaded.module.set_submodule(name, Nf4Linear(loaded.module.get_submodule(name), device).cpu())
    if gpus and size > gpus[0]:
        _spread(loaded.module, gpus)
    else:
        loaded.module.to(device)
    return loaded


def _size(folder: Path, dtype: torch.dtype, quantized: list[Projection]) -> float:
    values = sum(math.prod(tensor.shape) for _, tensor in base_tensors(folder))
    packed = sum(each.in_features * each.out_features for each in quantized if not each.is_expert)
    return (values - packed) * dtype.itemsize + packed * NF4_BYTES


def _spread(module: Any, room: list[float]) -> None:
    """Fills each GPU in turn with whole layers."""
    from accelerate import dispatch_model, infer_auto_device_map

    limits = {index: int(size) for index, size in enumerate(room)}
    places = infer_auto_device_map(module, limits, list(module._no_split_modules or ()))
    if "disk" in places.values():
        raise InputError("The model's layers do not fit on this machine's GPUs. Serve the adapter with vLLM.")
    dispatch_model(module, places)
