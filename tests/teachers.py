"""A distillation step, done again with transformers and PEFT on the tokens that it sampled."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from peft import PeftModel

from lorafit.adapters.peft import write_adapter
from lorafit.rl import Teacher
from tests.commands import read_metrics, train_here
from tests.engines import plan_for
from tests.reference import base_model, random_adapter, reference_logprobs


def save_random_adapter(recipe, folder, seed, *overrides):
    spec = plan_for(recipe, folder.with_name("unused"), *overrides).spec
    write_adapter(folder, spec, random_adapter(spec, seed).items(), base_model=str(recipe.parent / "model"))
    return folder


def with_adapter(recipe, adapter):
    return PeftModel.from_pretrained(base_model(recipe.parent / "model"), adapter, is_trainable=True)


def logprobs_of(model, episodes, temperature):
    return reference_logprobs(model, [datum for episode in episodes for datum in episode.datums()], temperature)


@contextmanager
def taught_episodes():
    """Collects the episodes of each call to the teacher."""
    calls, score = [], Teacher.score
    with mock.patch.object(Teacher, "score", lambda self, episodes: calls.append(episodes) or score(self, episodes)):
        yield calls


def check_first_step(ranks, recipe, folder, teacher, *overrides, temperature=0.7, tolerance=1e-4):
    """From a non-zero adapter, with `teacher` as the reference's. Returns the run's first metrics."""
    start = save_random_adapter(recipe, folder / "start", seed=1)
    settings = ["task=distill", "train.steps=1", f"lora.from_adapter={start}", f"rollout.temperature={temperature}"]
    with taught_episodes() as calls, mock.patch("lorafit.rl.check_sync"):
        [line] = read_metrics(train_here(ranks, recipe, folder / "run", *settings, *overrides))
    [episodes] = calls
    student = with_adapter(recipe, start)
    ours, theirs = logprobs_of(student, episodes, temperature), logprobs_of(teacher, episodes, temperature).detach()
    (-(theirs - ours.detach()) * ours).mean().backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in student.parameters() if each.requires_grad])
    scored = [value for episode in episodes for value in episode.teacher_logprobs]
    assert scored == pytest.approx(theirs.tolist(), abs=tolerance)
    assert line["teacher_kl"] == pytest.approx((ours - theirs).mean().item(), abs=tolerance)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=10 * tolerance)
    assert line["teacher_kl"] > 0.1
    return line
