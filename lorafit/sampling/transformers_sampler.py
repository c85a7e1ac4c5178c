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
from transformers import AutoModelForCausalLM

from lorafit.adapters.peft_config import EXPERT_NAMES
from lorafit.adapters.spec import AdapterSpec, Projection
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
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=plan.dtype, trust_remote_code=plan.config.model.trust_remote_code
        ).requires_grad_(False)
        self.decoder = Decoder(self.model, load_tokenizer(plan.config.model), set(stop_ids))
        self.names = _model_names(self.model, folder)
        self.projections: dict[str, Projection] = {}  # of every adapter so far, by the name of the weight
        self.hooks: list[RemovableHandle] = []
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
            _part(self.model.get_parameter(self.names[name]), self.projections[name]).copy_(tensor)

    def _attach(self, spec: AdapterSpec, adapter: Part) -> None:
        self._detach()
        tensors = {name: tensor.to(self.model.dtype) for name, tensor in adapter}
        for module, site in spec.sites.items():
            hook = _adding(tensors[site.a_name], tensors[site.b_name], site.scale)
            layer = self.model.get_submodule(self.names[f"{module}.weight"].removesuffix(".weight"))
            self.hooks.append(layer.register_forward_hook(hook))

    def _detach(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


def _adding(a: Tensor, b: Tensor, scale: float) -> Any:
    return lambda _module, inputs, output: output.add_(inputs[0] @ a.T @ b.T, alpha=scale)


def _model_names(model: Any, folder: Path) -> dict[str, str]:
    """The model's parameter for each of the checkpoint's tensors."""
    sources = Sources(model, base_tensors(folder))
    names = {f"{sources.module_name(module)}.weight": f"{module}.weight" for module, _ in model.named_modules()}
    return names | {key: name for name, parts in sources.converted.items() for key, _ in parts}


def _part(parameter: Tensor, projection: Projection) -> Tensor:
    """transformers stacks a layer's experts, and each one's gate and up, which the checkpoint keeps apart."""
    if not projection.is_expert:
        return parameter
    expert = parameter[int(projection.module.split(".")[-2])]
    is_up = projection.leaf in [up for _, up, _ in EXPERT_NAMES]
    return expert[-projection.out_features :] if is_up else expert[: projection.out_features]
