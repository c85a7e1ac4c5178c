"""Images through the commands, the Engine and the cache of features."""

import json
import re
import shlex
import stat
from contextlib import chdir

import pytest
import torch
from peft import AutoPeftModel
from transformers import AutoModelForImageTextToText

from lorafit.api.planning import plan_recipe
from lorafit.backends.image_encoder import ImageEncoder
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.sft import render_row
from lorafit.errors import InputError
from lorafit.models.image import Image
from lorafit.plan.memory import training_phase
from lorafit.plan.tower import tower_bytes
from lorafit.runs.report import report_page
from tests.commands import invoke, read_metrics, train_here
from tests.engines import open_engine, plan_for
from tests.plan.shapes import SHAPES
from tests.vision import chat, noise, save_tiny_vlm, their_inputs

PICTURES = [noise(160, 128, seed) for seed in range(4)]
SMALL = {"qwen3_5": "{max_pixels: 6144}", "idefics3": "{do_image_splitting: false}"}


@pytest.fixture
def assets(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets/lorafit/images"


@pytest.fixture
def encodings(monkeypatch):
    """Counts the runs of any tower."""
    runs, encode = [], ImageEncoder._encode
    monkeypatch.setattr(ImageEncoder, "_encode", lambda self, inputs: runs.append(1) or encode(self, inputs))
    return runs


def project(folder, model, task="sft", image_kwargs="{}"):
    rows = []
    for number, picture in enumerate(PICTURES):
        picture.save(folder / f"{number}.png")
        replies = {"chosen": f"No. {number}", "rejected": "None"} if task == "dpo" else {"completion": f"No. {number}"}
        rows.append(
            {"image": f"{number}.png", "prompt": "Which?"} | replies | ({"label": number < 2} if task == "kto" else {})
        )
    rows.append(rows[0] | {"image": None})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "recipe.yaml").write_text(
        f"task: {task}\nmodel: {{path: {model}, image_kwargs: {image_kwargs}}}\ndata: {{train: rows.jsonl}}\n"
        "lora: {rank: 4}\noptimizer: {lr: 1e-2}\ntrain: {epochs: 3, batch_size: 5}\n"
    )
    return folder / "recipe.yaml"


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_each_image_is_encoded_once_for_every_epoch_and_side(world, tmp_path, assets, encodings, task):
    model = save_tiny_vlm(tmp_path / "model", "qwen3_5")
    losses = [
        line["loss"] for line in read_metrics(train_here(world, project(tmp_path, model, task), tmp_path / "run"))
    ]
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert len(encodings) == len(PICTURES)


@pytest.mark.parametrize("family", SMALL)
def test_an_export_carries_the_processor_and_answers_as_chat_does(world, vlm, tmp_path, family):
    recipe = project(tmp_path, vlm(family), image_kwargs=SMALL[family])
    run = train_here(world, recipe, tmp_path / "run")
    assert invoke("export-adapter", run, "--merge", "--output", tmp_path / "merged").exit_code == 0
    asked, row = chat([PICTURES[1], "Which?"]), {"image": PICTURES[1], "prompt": "Which?", "completion": "No. 1"}
    with open_engine(world, plan_for(recipe, tmp_path / "unused")) as engine:
        adapter = engine.load(run)
        [datum], prompt = adapter.render(row), adapter.prompt(asked)
        [ours] = adapter.logprobs([datum])
    assert len(prompt) < their_inputs(vlm(family), asked, add_generation_prompt=True)["input_ids"].shape[1]
    for folder, auto in ((run / "adapter", AutoPeftModel), (tmp_path / "merged", AutoModelForImageTextToText)):
        model, inputs = auto.from_pretrained(folder), their_inputs(folder, chat([PICTURES[1], "Which?"], ["No. 1"]))
        theirs = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
        torch.testing.assert_close(theirs[datum.is_target[1:], 0], ours, rtol=0, atol=1e-4)

    inputs = their_inputs(folder, asked, add_generation_prompt=True)
    assert inputs["input_ids"][0].tolist() == prompt
    wanted = adapter.tokenizer.decode(model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, len(prompt) :])
    words = "chat", run / "adapter", "--prompt", "Which?", "--max-tokens", 4, "--image"
    assert invoke(*words, tmp_path / "1.png").stdout.strip() == wanted.strip()
    assert "does not exist" in invoke(*words, tmp_path / "none.png").output

    card = (run / "adapter/README.md").read_text()
    serve = shlex.split(re.search(r"vllm serve .*", card)[0])
    assert json.loads(serve[serve.index("--mm-processor-kwargs") + 1]) == json.loads(datum.images[0].settings)

    clear = PICTURES[1].convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 20, 20))
    clear.save(run / "adapter/picture.png")
    code = re.search(r"(?s)```python\n(.*?)```", card)[1].replace("path/to/this/folder", ".").replace("=64", "=1")
    with chdir(run / "adapter"):
        exec(code, names := {})
    assert names["picture"].tobytes() == Image.of(clear).pixels().tobytes()


def test_the_cache_is_private_bounded_and_keyed_by_all_that_matters(vlm, tmp_path, assets, encodings, monkeypatch):
    def features(model, picture, **image_kwargs):
        config = Config(model={"path": str(model), "image_kwargs": image_kwargs}, data={"train": "none"})
        [datum] = render_row(Renderer.new(config), {"image": picture, "text": "A"}, 512)
        before = len(encodings)
        found = ImageEncoder(model, torch.float32, torch.device("cpu")).features(datum.tokens, datum.images)
        return found.values, len(encodings) - before

    model = vlm("idefics3")
    first, count = features(model, PICTURES[0])
    [file] = assets.glob("*/*.features")
    assert count == 1 and [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    again, count = features(model, PICTURES[0])
    assert count == 0 and torch.equal(again, first)

    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    again, count = features(model, PICTURES[0])
    assert count == 1 and torch.equal(again, first)

    tuned = AutoModelForImageTextToText.from_pretrained(save_tiny_vlm(tmp_path / "tuned", "idefics3"))
    tuned.model.connector.modality_projection.proj.weight.data[0, 0] += 1
    tuned.save_pretrained(tmp_path / "tuned")
    others = [
        (model, PICTURES[1], {}),
        (model, PICTURES[0], {"image_mean": [0.1] * 3}),
        (tmp_path / "tuned", PICTURES[0], {}),
    ]
    for folder, picture, settings in others:
        values, count = features(folder, picture, **settings)
        assert count == 1 and not torch.equal(values, first)

    monkeypatch.setenv("LORAFIT_IMAGE_CACHE_GIB", str(2.5 * file.stat().st_size / 2**30))
    features(model, PICTURES[0])
    features(model, PICTURES[2])
    assert len(list(assets.glob("*/*.features"))) == 2 and file.exists()  # which was used last but one


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_the_plan_counts_the_tower(vlm, family):
    plans = [
        plan_recipe(Config(model={"path": str(vlm(family))}, data={"train": "none", "images": x}))
        for x in (True, False)
    ]
    tower = ImageEncoder(vlm(family), torch.float32, torch.device("cpu"))._tower
    assert tower_bytes(plans[0]).weights == pytest.approx(sum(each.nbytes for each in tower.parameters()), rel=0.05)
    assert ["vision_tower" in training_phase(plan).rows for plan in plans] == [True, False]


def test_settings_that_cannot_work_are_refused_by_the_plan(vlm):
    def plan(path, image_kwargs, **sections):
        model = {"path": str(path), "image_kwargs": image_kwargs}
        return plan_recipe(Config(model=model, data={"train": "none", "images": True}, **sections))

    with pytest.raises(InputError, match=r"model\.image_kwargs: lorafit cannot train a model of type qwen3 on images"):
        plan(SHAPES / "Qwen3-0.6B", {"max_pixels": 9})
    with pytest.raises(InputError, match=r"model\.image_kwargs\.max_image_size: cannot change"):
        plan(vlm("idefics3"), {"max_image_size": {"longest_edge": 16}})
    with pytest.raises(InputError, match=r"distill\.teacher: lorafit cannot train a model of type llama on images"):
        teacher = {"teacher": str(SHAPES / "SmolLM2-360M")}
        plan(SHAPES / "SmolVLM-256M", {}, task="distill", distill=teacher)


def test_a_report_shows_thumbnails_and_no_other_address(tmp_path):
    thumbnail = Image.of(noise(640, 480)).thumbnail()
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "reward": 1}) + "\n")
    line = {
        "step": 1,
        "prompt": "Q",
        "completion": "A",
        "reward": 1,
        "images": [thumbnail, "https://example.com/a.png"],
    }
    (tmp_path / "rollouts/1.jsonl").write_text(json.dumps(line) + "\n")
    assert set(re.findall(r'<img src="([^"]*)"', report_page([tmp_path]))) == {thumbnail}
    assert Image.of(thumbnail).width == 160
