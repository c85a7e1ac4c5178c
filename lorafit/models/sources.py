"""Where in the checkpoint each of the model's tensors comes from. transformers renames some and stacks others."""

import threading
from collections import defaultdict
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from operator import getitem
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from lorafit.errors import InputError
from lorafit.models.families import VISION
from lorafit.models.storage import Table
from lorafit.models.weights import Sliceable, Weights, by_expert, with_grown_tables


def grow_config(config: PreTrainedConfig, rows: int) -> int:
    """Give the config's embedding and head at least this many rows, and return how many that adds."""
    text = config.get_text_config(decoder=True)
    if not rows or rows <= text.vocab_size:
        return 0
    if getattr(text, "hidden_size_per_layer_input", 0):
        raise InputError(
            f"model.new_tokens: {config.model_type} has an embedding for each layer, which cannot grow. "
            "Name some of its unused tokens in lora.train_tokens."
        )
    added, text.vocab_size = rows - text.vocab_size, rows
    return added


def parameters_on_meta() -> AbstractContextManager[object]:
    """A model that this thread builds here has no weights. Its buffers are real, as no checkpoint holds RoPE's."""
    builder = threading.get_ident()

    def on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        is_left = parameter.is_meta or threading.get_ident() != builder
        return parameter if is_left else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(on_meta)  # type: ignore[arg-type]


def model_class(config: Any) -> Any:
    """Return the auto class that builds this model with its head. Qwen3-VL has no class for text alone."""
    sees_only = config.model_type in VISION and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if sees_only else AutoModelForCausalLM


class Sources:
    def __init__(self, model: PreTrainedModel, stored: Weights, added_rows: int = 0) -> None:
        """The model's embedding and head have `added_rows` more than the checkpoint's."""
        self.model, self.stored = model, dict(stored)
        self.by_expert = by_expert(self.stored, model.config.model_type)
        wanted = model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in wanted.items()}
        self.renamed: dict[str, str] = {}  # from the model's name to the checkpoint's
        self.converted: dict[str, list[tuple[str, str]]] = defaultdict(list)  # to its parts, and their patterns
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(self.stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted:
                self.renamed[key] = key
            elif pattern is None:
                self.renamed[name] = key
            else:
                targets = self._converters[pattern].target_patterns
                for target in targets:
                    self.converted[name.replace(targets[0], target)].append((key, pattern))
        self.tables = self._tables(added_rows)
        self.stored = dict(with_grown_tables(self.stored.items(), self.tables))

    def __contains__(self, name: str) -> bool:
        return name in self.renamed or name in self.converted

    def __getitem__(self, name: str) -> Sliceable:
        """The result is lazy if the checkpoint has the tensor as it is. Otherwise it is put together whole."""
        if name not in self:
            raise InputError(f"model.path: the checkpoint has no {name}.")
        source = self.stored[self.renamed[name]] if name in self.renamed else self._convert(name)
        if tuple(source.shape) != self.shapes[name]:
            raise InputError(f"model.path: {name} is {tuple(source.shape)}, but config.json gives {self.shapes[name]}.")
        return source

    def expert(self, module: str, *shape: int) -> Sliceable:
        """A routed expert's weight as [out, in], or its bias, however the checkpoint stores it."""
        name = f"{module}.{'weight' if len(shape) == 2 else 'bias'}"
        if name not in self.by_expert:
            raise InputError(f"model.path: the checkpoint has no {name}.")
        if (found := tuple(self.by_expert[name].shape)) != shape:
            raise InputError(f"model.path: {name} is {found}, but config.json gives {shape}.")
        return self.by_expert[name]

    def module_name(self, name: str) -> str | None:
        """Return the checkpoint's name for this linear layer, if it holds the weight as it is."""
        key = self.renamed.get(f"{name}.weight")
        if key and f"{name}.weight" == f"{self.model.base_model_prefix}.{key}":
            return name  # a checkpoint saved without the head lacks a prefix that PEFT needs
        return key.removesuffix(".weight") if key else None

    def _tables(self, added_rows: int) -> tuple[Table, ...]:
        names = {module: name for name, module in self.model.named_modules()}
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        (rows, hidden), is_tied = embedding.weight.shape, head.weight is embedding.weight
        return tuple(
            Table(self.module_name(names[each]) or names[each], rows, rows - added_rows, width, each is head, is_tied)
            for each, width in ((embedding, hidden), (head, head.weight.shape[1]))
        )

    def _convert(self, name: str) -> Tensor:
        parts = self.converted[name]
        converter = deepcopy(self._converters[parts[0][1]])
        first = next(other for other, same in self.converted.items() if same == parts)
        for key, pattern in parts:
            converter.add_tensor(first, key, pattern, partial(getitem, self.stored[key], slice(None)))
        tensor = converter.convert(first, model=self.model, config=self.model.config)[name]
        return tensor[0] if isinstance(tensor, list) else tensor
