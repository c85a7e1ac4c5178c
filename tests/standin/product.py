"""All that the stand-in knows of lorafit."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import lorafit.backends.fsdp2.trainer
import lorafit.backends.megatron.trainer  # noqa: F401  (both are imported before a case is forked)
from lorafit.adapters.resolve import adapter_spec
from lorafit.api.planning import plan_recipe
from lorafit.backends.build import load_base
from lorafit.backends.feature_cache import LIMIT_VARIABLE
from lorafit.backends.image_encoder import ImageEncoder
from lorafit.backends.kernel_check import check_kernels
from lorafit.config.load import load_config
from lorafit.data.datum import Datum
from lorafit.data.tokens import Tokens
from lorafit.engine.losses import bind
from lorafit.plan.gpus import GIB
from lorafit.plan.memory import training_phase
from lorafit.plan.tower import tower_bytes
from lorafit.world import World
from tests.standin.case import RecordedRows, Step
from tests.standin.device import CUDA

OPERATORS = "lorafit"  # the namespace of our custom operators
DEFAULTS = {"data.max_length": 4096, "train.micro_batch_tokens": 4096, "recompute.granularity": "none"}
DEFAULTS["train.cuda_graphs"] = "false"  # recording needs the driver


class AmongPeers(World):
    def share(self, value):
        """The other ranks say what this one does, and report a loss even if this one has none."""
        if isinstance(value, tuple):
            theirs = tuple({"loss": 1.0} | part if isinstance(part, dict) else part for part in value)
            return [value] + [theirs] * (self.size - 1)
        return [value] * self.size


def build_step(case, device, folder, weights):
    """A function that trains on one batch, as `lorafit sft` would on this card; and the plan's `Outcome.estimate`."""
    defaults = [f"{key}={value}" for key, value in DEFAULTS.items() if f"{key}=" not in case.settings]
    defaults += ["data.images=true"] * case.has_images
    config = load_config(None, [f"model.path={folder}", f"data.train={__file__}", *defaults, *case.settings.split()])
    plan = plan_recipe(config, case.ranks, gpu=case.card, check_memory=False)
    if case.checks_kernels:
        device.outcome.check = device.step = Step()
        with patch("torch.Generator") as generator, patch("lorafit.kernels.check._error", return_value=0):
            generator.return_value.manual_seed.return_value = None  # there are no values to draw, or to compare
            check_kernels(plan, CUDA)
        device.step = Step()
    trainer = load_base(plan, AmongPeers(case.rank, case.ranks, CUDA, device.host_group), weights)
    spec = adapter_spec(config.lora, trainer.projections, trainer.tables, config.model)
    adapter = trainer.add_adapter(spec, config.optimizer)

    if case.has_images:
        os.environ[LIMIT_VARIABLE] = "0"  # there are no values to keep, so the tower runs in every step
        trainer.images = ImageEncoder(Path(folder), trainer.dtype, CUDA, weights)
        if not plan.vision.has_grid:  # the other families' towers go by their pixels' values, so only Qwen's runs
            made = partial(torch.empty, dtype=trainer.dtype, device=CUDA)
            trainer.images._fetch = lambda spans: {each.key: made(each.length, 1, plan.shape.hidden) for each in spans}
    run_packs = trainer.run_packs

    def run_packs_with_answers(packs, *args, **kwargs):
        device.answer = partial(_answer, device, plan, len(packs[0].tokens))
        return run_packs(packs, *args, **kwargs)

    def step(rows):
        if case.offloads_base:
            with trainer.base_offloaded():
                list(trainer.merged_tensors(adapter))
        if case.has_images and not plan.vision.has_grid:
            rows = [(Tokens(ids, [replace(span, grid=None) for span in ids.images]), rest) for ids, rest in rows]
        batch = [Datum(tokens, is_target) for tokens, is_target in rows]
        if case.targets:
            batch = [Datum(d.tokens, d.weights, targets=d.tokens[:, None].repeat(case.targets, 1)) for d in batch]
        if isinstance(rows, RecordedRows):
            trainer.forward_backward(adapter, batch, bind(*rows.loss, CUDA), **rows.scoring)
        else:
            trainer.forward_backward(adapter, batch, lambda found: (-found.logprobs.sum() / found.batch_tokens, {}))
        trainer.step(adapter, 1e-5, clip=1.0)

    trainer.run_packs = run_packs_with_answers
    rows = {name: gib * GIB for name, gib in training_phase(plan).rows.items()}
    tower, for_images = tower_bytes(plan).weights, rows.get("vision_tower", 0)
    held = rows["base_weights"] + rows["adapter_and_optimizer"] + tower
    return step, (held, rows["activations"] + rows["logprob_chunk"] + for_images - tower)


def _answer(device, plan, pack_tokens, tensor, place):
    """What Megatron reads back from the device, where ones would not do. A pipeline gets one size of pack a step."""
    if "p2p_communication" in place:  # the shape of what the neighbouring stage sends
        return torch.tensor([pack_tokens // plan.layout.token_multiple, 1, plan.shape.hidden])
    if "moe/" in place:  # rows for each expert or rank, if the router is even
        routed = next(launch for launch in reversed(device.step.launches) if launch.name == "topk").shapes[0][0]
        gathered = plan.layout.tensor if plan.layout.expert == 1 else 1
        rows = torch.arange(gathered * routed * plan.shape.experts.per_token)
        return (rows % tensor.numel()).bincount(minlength=tensor.numel()).view(tensor.shape).to(tensor.dtype)
    return None
