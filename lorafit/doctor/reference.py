"""The same training in transformers on the CPU: autograd through W + BA, one unpacked example at a time."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from lorafit.adapters.spec import AdapterSpec
from lorafit.config.engine import AdamSettings
from lorafit.data.datum import Datum

# An eps above the gradients keeps an update proportional to them. With a usual one Adam's first updates are all sign,
# and rounding in a gradient near zero would move a weight by the whole rate.
LR, OPTIMIZER = 0.05, AdamSettings(eps=0.1, weight_decay=0.1)


class Trained(NamedTuple):
    losses: list[float]
    gradients: dict[str, Tensor]  # Adam's first moment: a weighted sum of all the steps' gradients
    updates: dict[str, Tensor]  # from the first values to the last


def train_reference(
    folder: Path, dtype: torch.dtype, spec: AdapterSpec, start: dict[str, Tensor], batches: list[list[Datum]]
) -> Trained:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    adapter = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    optimizer = torch.optim.AdamW(adapter.values(), LR, OPTIMIZER.betas, OPTIMIZER.eps, OPTIMIZER.weight_decay)
    losses = []
    for batch in batches:
        weights = _merged(model, spec, adapter)
        loss = -torch.cat([_logprobs(model, weights, example) for example in batch]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    gradients = {name: optimizer.state[tensor]["exp_avg"] for name, tensor in adapter.items()}
    return Trained(losses, gradients, {name: tensor.detach() - start[name] for name, tensor in adapter.items()})


def _merged(model: Any, spec: AdapterSpec, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {name: weight.detach().to(torch.float32, copy=True) for name, weight in model.named_parameters()}
    for module, site in spec.sites.items():
        update = site.scale * adapter[site.b_name] @ adapter[site.a_name]
        if not site.projection.is_expert:
            weights[f"{module}.weight"] += update
            continue
        # transformers stacks a layer's experts, each with its gate above its up.
        experts, index, leaf = module.rsplit(".", 2)
        stack = weights[f"{experts}.{'down_proj' if leaf == 'down_proj' else 'gate_up_proj'}"]
        first = len(update) if leaf == "up_proj" else 0
        stack[int(index), first : first + len(update)] += update
    return {name: weight.to(model.dtype) for name, weight in weights.items()}


def _logprobs(model: Any, weights: dict[str, Tensor], example: Datum) -> Tensor:
    tokens = torch.from_numpy(example.tokens)
    logits = torch.func.functional_call(model, weights, (tokens[None],), {"use_cache": False}).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[torch.from_numpy(example.is_target[1:]), 0]
