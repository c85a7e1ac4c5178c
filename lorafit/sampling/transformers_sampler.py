"""The transformers sampler. Each rank holds a copy of the model and samples its share of the prompts."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import AutoModelForCausalLM, Mxfp4Config

from lorafit.adapters.merge import merge_block
from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.errors import InputError
from lorafit.models.experts import expert_view, stack_name
from lorafit.models.files import read_config
from lorafit.models.sources import Sources
from lorafit.models.tokenizer import load_tokenizer
from lorafit.models.weights import base_tensors
from lorafit.plan.plan import Plan
from lorafit.sampling.buckets import Part, broadcast_buckets
from lorafit.sampling.decoding import Decoder
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.weights import Extent
from lorafit.world import World

type Waiting = tuple[Request, Future[list[Completion]]]

SEQUENCES_AT_ONCE = 64


class TransformersSampler:
    def __init__(self, plan: Plan, world: World, folder: Path, stop_ids: list[int]) -> None:
        self.world = world
        self.needs: Extent = "modules" if plan.config.rollout.merge_lora else "adapter"
        is_mxfp4 = (read_config(str(folder)).get("quantization_config") or {}).get("quant_method") == "mxfp4"
        expanded: dict[str, Any] = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=plan.dtype, trust_remote_code=plan.config.model.trust_remote_code, **expanded
        ).requires_grad_(False)
        self.decoder = Decoder(self.model, load_tokenizer(plan.config.model), set(stop_ids))
        self.names = _model_names(self.model, folder)
        self.projections: dict[str, Projection] = {}  # of every adapter so far, by the name of the weight
        self.hooks: list[RemovableHandle] = []
        self.base_experts: dict[str, Tensor] = {}  # on the host, while an adapter is merged into the model's
        self.engines, self.version = 1, ""
        self._waiting: SimpleQueue[list[Waiting]] = SimpleQueue()
        self._thread = ThreadPoolExecutor(1)

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        self.model.to(self.world.device)
        tensors = (item for bucket in broadcast_buckets(self.world, weights) for item in bucket.tensors().items())
        if self.needs == "adapter":
            self._attach(spec, tensors)
        else:
            self._load_merged(spec, tensors)
        self.version = version

    def submit(self, engine: int, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        waiting: list[Waiting] = [(request, Future()) for request in requests]
        self._waiting.put(waiting)
        self._thread.submit(self._sample_waiting)
        return [future for _, future in waiting]

    def rest(self) -> None:
        self._detach()
        self.model.to("cpu")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _sample_waiting(self) -> None:
        """Whatever has come while the last batch ran makes the next."""
        waiting = [each for _ in range(self._waiting.qsize()) for each in self._waiting.get()]
        size = max(SEQUENCES_AT_ONCE // max((request.count for request, _ in waiting), default=1), 1)
        try:
            if self.world.device.type == "cuda":
                torch.cuda.set_device(self.world.device)  # each thread has its own
            for some in batched(waiting, size):
                groups = self.decoder.decode([request for request, _ in some], self.version)
                for (_, future), group in zip(some, groups, strict=True):
                    future.set_result(group)
        except Exception as error:
            for future in (future for _, future in waiting if not future.done()):
                future.set_exception(error)

    def _load_merged(self, spec: AdapterSpec, merged: Part) -> None:
        self.projections |= {f"{module}.weight": site.projection for module, site in spec.sites.items()}
        for name, tensor in merged:
            projection = self.projections.get(name)
            (self._expert(projection) if projection and projection.is_expert else self._weight(name)).copy_(tensor)

    def _attach(self, spec: AdapterSpec, adapter: Part) -> None:
        self._detach()
        tensors = dict(adapter)
        for module, site in spec.sites.items():
            a, b = tensors[site.a_name], tensors[site.b_name]
            if site.projection.is_expert:  # transformers has no module for one expert, on which to hook
                name = self._stack(site.projection)
                if name not in self.base_experts:
                    self.base_experts[name] = self.model.get_parameter(name).to("cpu", copy=True)
                weight = self._expert(site.projection)
                weight.copy_(merge_block(site, weight, a, b))
            else:
                layer = self.model.get_submodule(self.names[f"{module}.weight"].removesuffix(".weight"))
                hook = _adding(a.to(self.model.dtype), b.to(self.model.dtype), site.scale)
                self.hooks.append(layer.register_forward_hook(hook))

    def _detach(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()
        while self.base_experts:
            name, weights = self.base_experts.popitem()
            self.model.get_parameter(name).copy_(weights)

    def _weight(self, name: str) -> Tensor:
        return self.model.get_parameter(self.names[name])

    def _stack(self, projection: Projection) -> str:
        """The model's parameter that holds this expert's weight."""
        return self.names.get(f"{projection.module}.weight") or self.names[stack_name(projection.module)]

    def _expert(self, projection: Projection) -> Tensor:
        stack = self.model.get_parameter(self._stack(projection))
        if stack.element_size() == 1:
            raise InputError("rollout.engine: transformers cannot sample with adapters on FP8 experts. Use vllm.")
        return expert_view(stack, projection.module, projection.interleaved)


def _adding(a: Tensor, b: Tensor, scale: float) -> Any:
    return lambda _module, inputs, output: output.add_(inputs[0] @ a.T @ b.T, alpha=scale)


def _model_names(model: Any, folder: Path) -> dict[str, str]:
    """The model's parameter for each of the checkpoint's tensors."""
    sources = Sources(model, base_tensors(folder))
    names = {f"{sources.module_name(module)}.weight": f"{module}.weight" for module, _ in model.named_modules()}
    stacks = {key: name for name, key in sources.renamed.items() if ".experts." in key}
    return stacks | names | {key: name for name, parts in sources.converted.items() for key, _ in parts}
