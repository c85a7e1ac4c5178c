"""The same training in transformers and PEFT, one unpacked example at a time, and the comparison with ours."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lorafit.adapters.peft import write_adapter
from lorafit.adapters.peft_config import ExportLayout
from lorafit.api.planning import plan_recipe
from lorafit.config.schema import Config
from lorafit.data.datum import Datum
from tests.models import VOCAB
from tests.single import build_trainer
from tests.trees import random_forest

LR, STEPS, TOLERANCE = 3e-3, 3, 1e-4
_EXPECTED = {}


def make_trainer(world, folder, **sections):
    """A Trainer from a recipe's sections, in fp32 and uncompiled unless they say otherwise."""
    recipe = {
        "model": {"path": str(folder), "dtype": "float32"},
        "data": {"train": __file__, "max_length": 48},
        "lora": {"rank": 4, "alpha": 8},
        "train": {"compile": False},
        # Adam's first steps are all sign, so with a smaller eps rounding noise in a tiny gradient moves a weight by LR.
        "optimizer": {"eps": 1e-5, "weight_decay": 0.1},
    }
    for name, values in sections.items():
        recipe[name] = recipe.get(name, {}) | values if isinstance(values, dict) else values
    config = Config.model_validate(recipe)
    trainer = build_trainer(plan_recipe(config, world.size), world)
    trainer.config, trainer.clip = config, config.optimizer.clip
    return trainer


def random_adapter(spec, seed=0):
    """With a non-zero B: a zero one hides most faults."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in spec.shapes().items()}
    return {name: tensor + (tensor.dim() == 1) for name, tensor in tensors.items()}


def random_batch(seed=0, lengths=(37, 5, 21, 12, 30), vocab=VOCAB):
    """Uneven lengths and target counts, so that a mean of means differs from the mean."""
    random = np.random.default_rng(seed)
    return [Datum(random.integers(vocab, size=n), np.arange(n) >= random.integers(1, n)) for n in lengths]


def mean_loss(targets):
    return -targets.logprobs.sum() / targets.batch_tokens, {}


def train(trainer, batches):
    """Each step's loss and gradient norm, in one list."""
    figures = []
    for batch in batches:
        trainer.forward_backward(batch, mean_loss)
        result = trainer.step(LR)
        figures += [result.loss, result.grad_norm]
    return figures


def base_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def peft_model(base, spec, tensors, scratch):
    """PEFT's own model, loaded from our export."""
    form, folder = ExportLayout.of(base.config.to_dict()), Path(base.name_or_path)
    write_adapter(Path(scratch), spec, tensors.items(), base_model="tiny", form=form, base=folder)
    return PeftModel.from_pretrained(base, scratch, is_trainable=True, torch_device="cpu")


def with_trainable_tokens(base, spec, tensors, scratch):
    """The same, with the rows as PEFT's own `trainable_token_indices`, which our export need not use."""
    layers = replace(spec, tables=())
    write_adapter(Path(scratch), layers, [(name, tensors[name]) for name in layers.shapes()], base_model="tiny")
    config, weights = PeftConfig.from_pretrained(scratch), load_file(f"{scratch}/adapter_model.safetensors")
    config.trainable_token_indices = {site.table.leaf: list(site.tokens) for site in spec.tables}
    for site in (site for site in spec.tables if not site.rows_owner):
        rows = base.get_submodule(site.table.module).weight[list(site.tokens)] + tensors[site.rows_name]
        weights[f"base_model.model.{site.table.module}.token_adapter.trainable_tokens_delta"] = rows.detach()
    save_file(weights, f"{scratch}/adapter_model.safetensors")
    return PeftModel.from_pretrained(base, scratch, config=config, is_trainable=True, torch_device="cpu")


def reference_logprobs(model, batch, temperature=1.0):
    found = []
    for example in batch:
        tokens = torch.from_numpy(example.tokens)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].float() / temperature
        found.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[torch.from_numpy(example.is_target[1:]), 0])
    return torch.cat(found)


def reference_train(model, parameters, batches, weight_decay=0.1):
    optimizer, figures = torch.optim.AdamW(parameters, lr=LR, eps=1e-5, weight_decay=weight_decay), []
    for batch in batches:
        loss = -reference_logprobs(model, batch).mean()
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return figures


def merged_model(base, spec, tensors):
    """transformers' model on W + BA, for what PEFT cannot train: an adapter for each expert, shared A's, and
    trained rows beside LoRA on the same table.
    """
    weights = {name: weight.detach() for name, weight in base.named_parameters(remove_duplicate=not spec.tables)}
    halves = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}

    def call(**inputs):
        merged = {name: weight.clone() for name, weight in weights.items()}
        for module, site in spec.sites.items():
            update = site.scale * tensors[site.b_name] @ tensors[site.a_name]
            if not site.projection.is_expert:
                merged[f"{module}.weight"] += update
                continue
            block, expert, name = module.replace("block_sparse_moe", "mlp").rsplit(".", 2)
            start = halves.get(name, 0) * len(update)
            stacked = merged[f"{block}.{'gate_up_proj' if name in halves else 'down_proj'}"]
            stacked[int(expert), start : start + len(update)] += update
        for site in spec.tables:
            name = f"{site.table.module}.weight"
            merged[name] += site.scale * tensors[site.b_name] @ tensors[site.a_name] if site.rank else 0
            merged[name][list(site.tokens)] += tensors[site.rows_name] if site.tokens else 0
        return torch.func.functional_call(base, merged, kwargs=inputs, tie_weights=not spec.tables)

    return call


def reference_figures(base, spec, start, batches, scratch, weight_decay=0.1):
    has_rows = any(site.tokens for site in spec.tables)
    is_beyond_peft = any(site.projection.is_expert or site.a_owner != module for module, site in spec.sites.items())
    if is_beyond_peft or (has_rows and any(site.rank for site in spec.tables)):
        parameters = [tensor.requires_grad_() for tensor in start.values()]
        return reference_train(merged_model(base, spec, start), parameters, batches, weight_decay)
    model = (with_trainable_tokens if has_rows else peft_model)(base, spec, start, scratch)
    return reference_train(model, [each for each in model.parameters() if each.requires_grad], batches, weight_decay)


def check_training(world, folder, scratch, base=None, **sections):
    """From one non-zero adapter, AdamW steps give the reference's figures, and the export the trainer's log-probs."""
    trainer = make_trainer(world, folder, **sections)
    spec, batches = trainer.spec, [random_forest(0, rows=7), *(random_batch(seed) for seed in range(1, STEPS))]
    start = random_adapter(spec)
    trainer.load_adapter(start.items())
    figures = train(trainer, batches)
    logprobs, trained = trainer.logprobs(batches[0]), dict(trainer.adapter_state())
    if not world.is_leader:
        return figures
    load = base or (lambda: base_model(folder))
    key = (str(folder), repr(spec), base)
    if key not in _EXPECTED:  # layout, packing and recompute are not the reference's concern
        decay = trainer.config.optimizer.weight_decay
        _EXPECTED[key] = reference_figures(load(), spec, start, batches, f"{scratch}/start", decay)
    assert figures == pytest.approx(_EXPECTED[key], rel=TOLERANCE)
    with torch.no_grad():
        exported = reference_logprobs(peft_model(load(), spec, trained, f"{scratch}/trained"), batches[0])
    torch.testing.assert_close(logprobs, exported, rtol=0, atol=TOLERANCE)
    return figures
