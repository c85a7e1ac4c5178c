"""GRPO, distillation and evaluation on rows with images, and tools and environments that return them."""

import json
from dataclasses import replace

import pytest

from lorafit import Image, Tokens
from lorafit.errors import InputError, RunError
from lorafit.rl import Episode, Group, Turn
from lorafit.rl.hosted import Instance
from lorafit.sampling.protocol import Request
from tests.commands import read_metrics, train_here
from tests.engines import plan_for, planned, scored_on, train
from tests.grpo import KL_LIMIT, VLLM_DTYPE, VLLM_KL_LIMIT, make_project, open_policy, read_rollouts, rollout_kl
from tests.sampling.checks import distance
from tests.vision import chat, noise, save_tiny_vlm

RECIPE = """\
task: grpo
model: {path: model, dtype: float32}
data: {train: rows.jsonl, eval: held.jsonl, max_length: 400}
lora: {rank: 4, alpha: 8}
optimizer: {lr: 2e-2, schedule: constant, warmup_steps: 0}
train: {steps: 2, batch_size: 3, eval_every: null}
grpo: {group_size: 2, reward: "mine.py:score", reward_workers: 1}
rollout: {engine: transformers, max_new_tokens: 5}
"""
CODE = """\
import PIL.Image

def score(completion, images):
    return {"score": sum(map(ord, completion)) % 9, "widths": sum(image.width for image in images)}

class Camera:
    def reset(self):
        return [" And this: ", PIL.Image.new("RGB", (70, 64), "blue")]

    def step(self, reply):
        return PIL.Image.new("RGB", (64, 64), (len(reply), 9, 9)), 0, False

def photo(*parts):
    image = PIL.Image.new("RGB", (8, 8))
    return [image if part is None else {"type": "image", "image": image} if part == 1 else part for part in parts]
"""


def project(folder, family):
    """Two rows differ only in their pictures, and one has none."""
    save_tiny_vlm(folder / "model", family)
    for seed in range(3):
        noise(96, 64, seed).save(folder / f"{seed}.png")
    rows = [{"prompt": "What is it?", "image": f"{seed}.png"} for seed in range(3)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows[:2], {"prompt": "Hello"}]))
    (folder / "held.jsonl").write_text(json.dumps(rows[2]) + "\n")
    (folder / "mine.py").write_text(CODE)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder / "recipe.yaml"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return project(tmp_path_factory.mktemp("project"), "qwen3_5")


def camera(recipe):
    return [f"grpo.environment={recipe.parent}/mine.py:Camera", "grpo.max_turns=2"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_grpo_stays_on_policy(world, tmp_path, family):
    run = train_here(world, project(tmp_path, family), tmp_path / "run")
    assert all(line["rollout_kl"] < KL_LIMIT and line["grad_norm"] > 0 for line in read_metrics(run))
    shown = {(len(row.get("images", ())), row["rewards"]["score/widths"]) for row in read_rollouts(run)}
    assert shown == {(1, 96), (0, 0)}


def test_an_environments_images_are_trained_on_stored_distilled_and_evaluated(world, recipe, tmp_path):
    words = [*camera(recipe), "grpo.steps_per_rollout=2"]
    train_here(world, recipe, tmp_path / "run", *words, told_to_stop=lambda: True)
    run = train_here(world, recipe, tmp_path / "run", *words, resume=True)  # Step 2's episodes were in the checkpoint.
    assert all(line["rollout_kl"] < KL_LIMIT and line["turns"] == 2 for line in read_metrics(run))
    assert {row["rewards"]["score/widths"] for row in read_rollouts(run)} == {70 + 64, 96 + 70 + 64}

    words = ["task=distill", f"distill.teacher={run}/adapter", "train.steps=1"]
    [line] = read_metrics(train_here(world, recipe, tmp_path / "student", *words))
    assert line["rollout_kl"] < KL_LIMIT < abs(line["teacher_kl"])

    result, _ = scored_on(world, run, tmp_path / "student", output=tmp_path / "answers")
    assert result[str(run)].scores["reward"].mean == pytest.approx(read_metrics(run)[-1]["eval_reward"])
    assert {model.scores["reward/score/widths"].mean for model in result.models} == {96 + 70 + 64}


def test_a_prompt_keeps_its_images_through_an_update_and_a_checkpoint(world, recipe, tmp_path):
    with open_policy(world, plan_for(recipe, tmp_path)) as policy:
        policy.randomize()
        request = Request(policy.engine.prompt(chat([noise(96, 64), "Q"])), 2, 40, 0, stop_ids=[])
        with policy.adapter.serving() as sampler:
            answer = sampler.submit(request)
            sampler.sample([Request([1, 2], 1, 3, 0)])
            sampler.update()
        assert all(distance(policy.adapter, request, each) < 1e-4 for each in answer.result())
    asked = [{"role": "user", "content": "Q", "images": [request.tokens.images[0].image]}]
    group = Group("Q", [Episode(asked=asked, turns=[Turn(request.tokens, each)]) for each in answer.result()])
    stored = json.loads(json.dumps(group.to_json()))
    assert Group.from_json(stored) == group and len(stored["images"]) == 1


def test_a_tool_returns_images_among_its_text(recipe):
    tools = Instance([f"{recipe.parent}/mine.py:photo"], None, None)
    mixed, plain = (tools._text(tools.tools["photo"](*parts)) for parts in (["a", None, "b", 1], ["a", 2]))
    assert (len(mixed.images), len(mixed), mixed[::2], plain) == (2, 4, "ab", '["a", 2]')


def test_an_image_for_a_model_that_takes_none_ends_the_run(world, recipe, tiny, tmp_path):
    with pytest.raises(InputError, match="A tool or the environment returned an image, and"):
        train_here(world, make_project(tmp_path, tiny("qwen3")), tmp_path / "run", *camera(recipe))


@pytest.mark.vllm
def test_vllm_reads_the_trainers_tokens_and_images(vllm, world, tmp_path):
    """The sampler compares each prompt's ids with the trainer's, so it also shows that it would notice."""
    recipe = project(tmp_path, "qwen3_vl")
    words = ["rollout.engine=vllm", f"rollout.executable={vllm}", f"model.dtype={VLLM_DTYPE}", "data.images=true"]
    config, plan = planned(recipe, tmp_path / "run", *words, *camera(recipe))
    with open_policy(world, plan) as policy:
        lines = read_metrics(train(policy.engine, config))
        assert all(line["rollout_kl"] < VLLM_KL_LIMIT and line["turns"] == 2 for line in lines)
        tokens = policy.engine.prompt(chat([noise(96, 64), "Q", noise(64, 128)]))
        first, second = tokens.images
        larger = Tokens(tokens, [replace(first, image=Image.of(noise(128, 128))), second])
        with policy.adapter.serving() as sampler:
            [group] = sampler.sample([request := Request(tokens, 2, 4, 0)])
            with pytest.raises(RunError, match="not the trainer's"):
                sampler.sample([Request(larger, 1, 1, 0)])
        assert rollout_kl(policy, [group], [request], 1.0) < VLLM_KL_LIMIT
