"""A distillation step, done again with transformers and PEFT on the tokens that it sampled."""

from unittest import mock

import numpy as np
import pytest
import torch
from peft import PeftModel

from lorafit.adapters.peft import write_adapter
from lorafit.data.datum import Datum
from lorafit.rl.episode import Trace
from lorafit.tasks.grpo import loop
from tests.commands import read_metrics, train_here
from tests.engines import plan_for
from tests.reference import base_model, random_adapter, reference_logprobs


def save_random_adapter(recipe, folder, seed, *overrides):
    spec = plan_for(recipe, folder.with_name("unused"), *overrides).spec
    write_adapter(folder, spec, random_adapter(spec, seed).items(), base_model=str(recipe.parent / "model"))
    return folder


def with_adapter(recipe, adapter):
    return PeftModel.from_pretrained(base_model(recipe.parent / "model"), adapter, is_trainable=True)


def logprobs_of(model, samples, temperature):
    traces = [trace for sample in samples for trace in Trace.of(sample.turns)]
    batch = [Datum(np.array(trace.tokens), np.array(trace.is_sampled)) for trace in traces]
    return reference_logprobs(model, batch, temperature)


def check_first_step(ranks, recipe, folder, teacher, *overrides, temperature=0.7, tolerance=1e-4):
    """From a non-zero adapter, with `teacher` as the reference's. Returns the run's first metrics."""
    start = save_random_adapter(recipe, folder / "start", seed=1)
    settings = ["task=distill", "train.steps=1", f"lora.from_adapter={start}", f"rollout.temperature={temperature}"]
    with (
        mock.patch.object(loop, "rollout_rows", wraps=loop.rollout_rows) as written,
        mock.patch.object(loop, "check_sync"),
    ):
        [line] = read_metrics(train_here(ranks, recipe, folder / "run", *settings, *overrides))
    samples = [sample for group in written.call_args.args[0] for sample in group.samples]
    student = with_adapter(recipe, start)
    ours, theirs = logprobs_of(student, samples, temperature), logprobs_of(teacher, samples, temperature).detach()
    (-(theirs - ours.detach()) * ours).mean().backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in student.parameters() if each.requires_grad])
    scored = [value for sample in samples for value in sample.teacher]
    assert scored == pytest.approx(theirs.tolist(), abs=tolerance)
    assert line["teacher_kl"] == pytest.approx((ours - theirs).mean().item(), abs=tolerance)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=10 * tolerance)
    assert line["teacher_kl"] > 0.1
    return line
