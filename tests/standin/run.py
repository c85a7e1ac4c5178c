"""One case, in a process that ends with it."""

import faulthandler
import gc
import importlib
import json
import logging
import tempfile
import traceback
import warnings
from functools import cache
from pathlib import Path

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from triton.runtime.cache import triton_key

from tests.standin import planted, product
from tests.standin.batches import read_batch
from tests.standin.case import CARDS, Outcome, Step
from tests.standin.compiler import replace_launchers, take_compilations
from tests.standin.device import CUDA, Device
from tests.standin.driver import join_ranks, replace_driver
from tests.standin.models import QWEN_PROCESSOR, checkpoint_shapes, model_config

LATE_IMPORTS = (
    "transformers.models.auto.processing_auto",
    "transformers.models.llama.modeling_llama",
    "triton.compiler.code_generator",
    "triton.experimental.gluon",
    "torch._inductor.fx_passes.fuse_attention",
)


@cache
def warm_up():
    """What every case would do, whatever its card, is done once before they are forked."""
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    torch._inductor.codegen.common.init_backend_registration()
    torch._inductor.codecache.torch_key(), triton_key(), get_checkpoint_conversion_mapping("llama")
    gc.freeze()  # or each case's collections would walk, and so copy, all that was imported


def run_case(case):
    faulthandler.enable()
    warnings.simplefilter("ignore")  # torch has many for fake tensors
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it logs each error that it raises
    outcome = Outcome(case)
    device = Device(CARDS[case.card], outcome, product.OPERATORS)
    replace_driver(device)
    replace_launchers(device)
    join_ranks(device, case.rank, case.ranks)
    try:
        outcome.steps = _train(case, device, case.layers, case.batches)
        if case.layer_launches is not None:
            first, outcome.deeper = _train(case, device, case.layers + 1, case.batches[-1:] * 2)
            outcome.deeper.graphs += first.graphs
    except Exception:
        outcome.errors.append(f"crash: {traceback.format_exc()}")
    return outcome


def _train(case, device, layers, batches):
    config = model_config(case.model, num_hidden_layers=layers, **case.changes)
    shapes, steps = checkpoint_shapes(config, case.has_images), []
    with tempfile.TemporaryDirectory() as folder, device:
        config.save_pretrained(folder)
        Path(folder, "model.safetensors").touch()  # looked for, and not read
        if case.has_images:
            Path(folder, "preprocessor_config.json").write_text(json.dumps(QWEN_PROCESSOR))
        weights = [(name, torch.empty(shape, dtype=torch.bfloat16, device=CUDA)) for name, shape in shapes.items()]
        train, estimate = product.build_step(case, device, folder, weights)
        del weights
        for text in batches:
            rows = read_batch(text, config.get_text_config().vocab_size, getattr(config, "image_token_id", None))
            device.step = Step(text, tokens=sum(len(tokens) for tokens, _ in rows))
            gc.collect()
            held = device.memory.peak = device.memory.live
            train(rows)
            device.step.peak = device.memory.peak
            for name in case.plants:
                getattr(planted, name)(torch.empty(device.step.tokens, 2, 512, device=CUDA), layers)
            device.step.graphs, device.step.failed_guards = take_compilations()
            steps.append(device.step)
    if layers == case.layers:
        device.outcome.held, device.outcome.estimate = held, estimate
    device.step = Step()
    return steps
