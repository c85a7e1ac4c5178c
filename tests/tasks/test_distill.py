"""Distillation of tiny models, with the transformers sampler. A teacher on a server is in tests/sampling."""

import json
import shutil
from statistics import fmean

import pytest
import torch

import lorafit
from lorafit.runs.report import report_page
from tests.commands import curve, invoke, read_metrics, train_here
from tests.engines import evaluate_on
from tests.grpo import make_project, multi_turn, read_rollouts
from tests.models import save_tiny_model
from tests.reference import base_model
from tests.teachers import check_first_step, logprobs_of, save_random_adapter, taught_episodes, with_adapter
from tests.tokenizer import TEMPLATE, byte_tokenizer, save_tiny_tokenizer

RECIPE = """\
model: {path: model, dtype: float32}
distill: {teacher: teacher}
data: {train: train.jsonl, max_length: 96}
optimizer: {lr: 1e-2, eps: 1e-5, schedule: constant, warmup_steps: 0}
train: {steps: 4, batch_size: 3, compile: false}
grpo: {group_size: 2}
rollout: {engine: transformers, max_new_tokens: 8}
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny):
    """The teacher is of another family and size, and has spare rows that the student lacks."""
    folder = make_project(tmp_path_factory.mktemp("project"), tiny("qwen3")).parent
    save_tiny_tokenizer(save_tiny_model(folder / "teacher", "llama2", num_hidden_layers=4, vocab_size=104))
    (folder / "taught.yaml").write_text(RECIPE)
    return folder / "taught.yaml"


@pytest.fixture(scope="module")
def teacher(recipe):
    return base_model(recipe.parent / "teacher")


@pytest.fixture(scope="module")
def settings(recipe):
    return [f"data.eval={recipe.parent}/eval.jsonl", "train.eval_every=2", "grpo.steps_per_rollout=2"]


@pytest.fixture(scope="module")
def unbroken(world, recipe, settings):
    return train_here(world, recipe, recipe.parent / "unbroken", *settings)


@pytest.mark.parametrize("words", ["grpo.group_size=1", "distill.teacher_backend=fsdp2", "backend=fsdp2"])
def test_a_step_is_that_of_transformers_and_peft(world, recipe, teacher, tmp_path, words):
    check_first_step(world, recipe, tmp_path, teacher, words)


@pytest.mark.parametrize(
    "words", ["parallel.tensor=2", "parallel.pipeline=2", "parallel.tensor=2 distill.teacher_backend=fsdp2"]
)
def test_a_teacher_shares_two_ranks_with_the_student(two_ranks, recipe, teacher, tmp_path, words):
    check_first_step(two_ranks, recipe, tmp_path, teacher, *words.split())


def test_an_adapter_teaches_with_no_second_model(world, recipe, tmp_path):
    adapter = save_random_adapter(recipe, tmp_path / "adapter", 2, "lora.rank=6", "lora.target_modules=[up_proj]")
    check_first_step(world, recipe, tmp_path, with_adapter(recipe, adapter), f"distill.teacher={adapter}")
    assert "teacher_backend" not in json.loads((tmp_path / "run/plan.json").read_text())


def test_the_base_teaches_an_adapter_back_with_no_second_model(world, recipe, tmp_path):
    model = recipe.parent / "model"
    check_first_step(world, recipe, tmp_path, base_model(model), f"distill.teacher={model}")
    assert "teacher_backend" not in json.loads((tmp_path / "run/plan.json").read_text())


def test_episodes_are_taught_by_turn_and_their_rewards_only_logged(world, recipe, teacher, tmp_path):
    (tmp_path / "lower.jinja").write_text(TEMPLATE.replace("message.content", "message.content | lower"))
    words = [*multi_turn(tmp_path), f"model.chat_template={tmp_path}/lower.jinja"]  # which rewrites history
    line = check_first_step(world, recipe, tmp_path, teacher, *words)
    assert line["turns"] > 2 and line["reward"] > 0


def test_the_run_shows_teacher_kl_and_no_reward(unbroken):
    lines, rows = read_metrics(unbroken), read_rollouts(unbroken)
    assert not [name for fields in lines + rows for name in fields if "reward" in name or "advantage" in name]
    first = [row for row in rows if row["step"] == 1]
    by_token = fmean([row["teacher_kl"] for row in first], [row["tokens"] for row in first])
    assert by_token == pytest.approx(lines[0]["teacher_kl"])
    assert lines[0]["teacher_s"] > 0 == lines[1]["teacher_s"]
    best = min(lines[1::2], key=lambda line: line["eval_teacher_kl"])
    page = report_page([unbroken])
    assert f"eval_teacher_kl {best['eval_teacher_kl']:.4g}" in page
    closest, farthest = (f"teacher_kl {pick(row['teacher_kl'] for row in rows):.4g}</b>" for pick in (min, max))
    assert page.index("<h3>Best") < page.index(closest) < page.index("<h3>Worst") < page.index(farthest)


def test_a_run_stopped_within_a_rollout_resumes_exactly(world, recipe, settings, unbroken, tmp_path):
    train_here(world, recipe, tmp_path, *settings, told_to_stop=lambda: True)
    assert len(read_metrics(tmp_path)) == 1
    assert curve(train_here(world, recipe, tmp_path, *settings, resume=True)) == pytest.approx(curve(unbroken))


def test_eval_compares_the_means_over_tokens(world, recipe, teacher, unbroken):
    with taught_episodes() as calls:
        result = evaluate_on(world, unbroken, "grpo.reward=gsm8k")
    students = base_model(recipe.parent / "model"), with_adapter(recipe, unbroken / "adapter")
    for figure, student, episodes in zip((result.base, result.adapter), students, calls, strict=True):
        expected = logprobs_of(student, episodes, 1) - logprobs_of(teacher, episodes, 1)
        assert figure.mean == pytest.approx(expected.mean().item(), abs=1e-4)
    assert result.adapter.mean == pytest.approx(read_metrics(unbroken)[-1]["eval_teacher_kl"])
    assert [result.metric, *(more.metric for more in result.more)] == ["teacher_kl", "reward"]


def test_a_sweep_from_python_names_the_point_that_came_closest(here, recipe, tmp_path):
    swept = lorafit.distill(
        recipe,
        data={"eval": str(recipe.parent / "train.jsonl")},
        train={"steps": 8},
        grpo={"group_size": 8},
        sweep={"optimizer.lr": [1e-9, 3e-3]},
        output=tmp_path,
    )
    idle, taught = (point.metrics[-1]["eval_teacher_kl"] for point in swept.points)
    assert taught < 0.8 * idle
    assert swept.best.metrics[-1]["eval_teacher_kl"] == taught


def test_inspect_data_shows_the_prompts(recipe):
    assert "<turn>assistant" in invoke("inspect-data", recipe).output


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_another_vocabulary_is_refused_before_any_weights_are_read(recipe, tmp_path, flags):
    other = tmp_path / "other"
    byte_tokenizer(TEMPLATE, "</s>", []).save_pretrained(other)
    shutil.copy(recipe.parent / "teacher/config.json", other)
    (other / "model.safetensors").write_text("never read")
    result = invoke("distill", recipe, f"distill.teacher={other}", "--output", tmp_path / "run", *flags)
    assert result.exit_code == 2
    assert "another vocabulary" in result.output and "0 is '!' to the teacher and '<unk>'" in result.output


def test_a_teacher_that_ends_turns_with_another_token_scores_the_act_of_stopping(world, recipe, tmp_path):
    """The student ends its turns in </s>, and the teacher in <unk>."""
    folder = shutil.copytree(recipe.parent / "teacher", tmp_path / "teacher")
    save_tiny_tokenizer(folder, TEMPLATE.replace("eos_token", "'<unk>'"))
    words = [f"distill.teacher={folder}", "train.steps=1", "grpo.group_size=24", "rollout.temperature=3"]
    with taught_episodes() as calls:
        train_here(world, recipe, tmp_path / "run", *words)
    model, ends = base_model(folder), set()
    for episode in calls[0]:
        [turn], last = episode.turns, episode.turns[0].completion.tokens[-1]
        before = torch.tensor([turn.read + turn.completion.tokens[:-1]])
        logprobs = (model(input_ids=before).logits[0, -1] / 3).log_softmax(-1)
        assert episode.teacher_logprobs[-1] == pytest.approx(
            logprobs[[0, 2] if last == 2 else [last]].logsumexp(0).item(), abs=1e-4
        )
        ends |= set() if turn.completion.truncated else {last}
    assert ends == {0, 2}
