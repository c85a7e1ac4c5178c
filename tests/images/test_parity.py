"""Packed rows with images train as transformers and PEFT train them, one at a time and from their own processor."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from lorafit.backends.image_inputs import prompt_images
from lorafit.config.engine import EngineSettings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum
from lorafit.data.sft import render_row
from lorafit.data.tokens import Tokens, position_shift, with_placeholders
from tests.backends.test_families import with_adapter
from tests.ranks import run_on_ranks
from tests.reference import LR, TOLERANCE, make_trainer, peft_model, random_adapter, train
from tests.vision import FAMILIES, chat, noise, their_inputs

WIDE, TALL, OTHER = noise(96, 64, seed=1), noise(64, 128, seed=2), noise(96, 64, seed=3)
ROWS = [
    chat([WIDE, "What is it?"], ["Noise."]),
    chat([WIDE, "What is it?"], ["Not much, really."]),  # which shares the image with the first
    chat([OTHER, "What is it?"], ["Noise."]),  # which has the first's very tokens
    chat(["Is", WIDE, "or", TALL, OTHER, "taller?"], ["The second."]),
    chat([WIDE, "What is beside", TALL], ["More."]),  # whose second image follows a shared prefix
    chat(["No picture."], ["None."]),
]
FULL = {"granularity": "full"}
TILES = FULL | {"tile_tokens": 16}
ONE_RANK = {family: (family, {}) for family in FAMILIES} | {
    "qwen3_5, tiles": ("qwen3_5", {"recompute": TILES}),
    "qwen3_5, fsdp2": ("qwen3_5", {"backend": "fsdp2"}),
    "qwen3_vl, recompute": ("qwen3_vl", {"recompute": FULL}),
    "gemma3, unpacked": ("gemma3", {"data": {"packing": False}}),
    "gemma4, unpacked": ("gemma4", {"data": {"packing": False}}),
}
TWO_RANKS = {
    "data": ("qwen3_5", {}),
    "tensor": ("qwen3_5", {"parallel": {"tensor": 2}}),
    "tensor, whole stream": ("qwen3_5", {"parallel": {"tensor": 2, "sequence": False}}),
    "tensor, tiles": ("qwen3_5", {"parallel": {"tensor": 2}, "recompute": TILES}),
    "context": ("qwen3_5", {"parallel": {"context": 2}, "recompute": FULL}),
    "pipeline": ("qwen3_5", {"parallel": {"pipeline": 2}}),
    "expert": ("qwen3_5_moe", {"parallel": {"expert": 2}}),
    "fsdp2, data": ("qwen3_vl", {"recompute": FULL}),
    "fsdp2, tensor": ("gemma3", {"parallel": {"tensor": 2}}),
}
_EXPECTED = {}


@cache
def renderer_of(folder):
    return Renderer.new(EngineSettings(model={"path": str(folder)}))


@cache
def data_of(folder):
    return [datum for row in ROWS for datum in render_row(renderer_of(folder), {"messages": row}, 512)]


@cache
def inputs_of(folder):
    return [their_inputs(folder, row) for row in ROWS]


def their_logprobs(model, folder):
    found = []
    for datum, inputs in zip(data_of(folder), inputs_of(folder), strict=True):
        assert inputs["input_ids"][0].tolist() == datum.tokens.tolist()
        logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
        found.append(logprobs.gather(1, inputs["input_ids"][0, 1:, None])[datum.is_target[1:], 0])
    return torch.cat(found)


def expected(folder, spec, start, scratch):
    """The first log-probs, then each of two steps' loss and gradient norm."""
    base = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if any(site.projection.is_expert for site in spec.sites.values()):
        tensors = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
        model, parameters = with_adapter(base, spec, tensors), list(tensors.values())
    else:
        model = peft_model(base, spec, start, scratch)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        assert len(parameters) == len(start)  # so PEFT has put no adapter in the tower
    optimizer, logprobs, figures = torch.optim.AdamW(parameters, lr=LR, eps=1e-5, weight_decay=0.1), [], []
    for _ in range(2):
        logprobs.append(their_logprobs(model, folder))
        (loss := -logprobs[-1].mean()).backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    return logprobs[0].detach(), figures


def trainer_for(world, folder, **sections):
    sections["data"] = {"max_length": 512} | sections.get("data", {})
    trainer = make_trainer(world, folder, **sections)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    return trainer


def wanted_of(folder, trainer, scratch):
    if (key := (str(folder), repr(trainer.spec))) not in _EXPECTED:
        _EXPECTED[key] = expected(Path(folder), trainer.spec, random_adapter(trainer.spec), scratch)
    return _EXPECTED[key]


def trains_as_transformers_does(world, folder, scratch, **sections):
    trainer, data = trainer_for(world, folder, **sections), data_of(Path(folder))
    assert (trainer.plan.settings.backend == "megatron") == ("qwen3_5" in str(folder) and "backend" not in sections)
    logprobs, figures = trainer.logprobs(data), train(trainer, [data, data])
    if world.is_leader:
        wanted_logprobs, wanted_figures = wanted_of(folder, trainer, scratch)
        torch.testing.assert_close(logprobs, wanted_logprobs, rtol=0, atol=TOLERANCE)
        assert figures == pytest.approx(wanted_figures, rel=TOLERANCE)
    return figures


@pytest.mark.parametrize("name", ONE_RANK)
def test_on_one_rank(world, vlm, tmp_path, name):
    family, sections = ONE_RANK[name]
    trains_as_transformers_does(world, vlm(family), tmp_path, **sections)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_on_two_ranks(vlm, tmp_path, name):
    family, sections = TWO_RANKS[name]
    checks = {name: (trains_as_transformers_does, {"folder": vlm(family), "scratch": tmp_path} | sections)}
    first, second = run_on_ranks(2, tmp_path, checks)[name]
    assert first == second


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("qwen3_5", "plain positions"),
        ("qwen3_vl", "plain positions"),
        ("qwen3_vl", {"deepstack": 0}),
        ("gemma3", {"bidirectional": "sliding"}),
        ("gemma4", {"bidirectional": "all"}),
        ("gemma4", {"bidirectional": None}),
    ],
    ids=str,
)
def test_wrong_positions_or_a_wrong_mask_would_show(world, vlm, tmp_path, monkeypatch, family, fault):
    trainer, data = trainer_for(world, vlm(family)), data_of(vlm(family))
    if fault == "plain positions":
        data = [Datum(d.tokens, d.weights, images=[replace(span, grid=None) for span in d.images]) for d in data]
    else:
        monkeypatch.setattr(trainer.images, "vision", replace(trainer.images.vision, **fault))
        monkeypatch.setattr(trainer.images, "_cache", None)
    error = trainer.logprobs(data) - wanted_of(vlm(family), trainer, tmp_path)[0]
    assert error.abs().max() > 20 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_image_is_computed_once_for_rows_that_share_it_and_never_for_another(world, vlm, family):
    trainer, (first, second, other, *_) = trainer_for(world, vlm(family)), data_of(vlm(family))
    assert first.tokens.tolist() == other.tokens.tolist()

    def computed(data):
        trainer.forward_backward(data, lambda targets: (targets.logprobs.sum(), {}))
        return trainer.step(0.0).computed_tokens

    assert computed([first, second]) <= len(first) + len(second) - first.images[0].stop
    assert computed([first, other]) == len(first) + len(other) - first.images[0].start


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_an_image_token_outside_a_span_is_only_a_token(world, vlm, family):
    trainer, (datum, *_) = trainer_for(world, vlm(family)), data_of(vlm(family))
    tokens = Tokens(datum.tokens, datum.images) + [trainer.images.vision.token_id] * 3
    longer = trainer.logprobs([Datum(tokens, np.append(datum.weights, [1, 1, 1]))])
    torch.testing.assert_close(longer[:-3], trainer.logprobs([datum]), rtol=0, atol=1e-5)
    assert longer.isfinite().all()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_padded_prompts_give_transformers_logits_and_collapse_to_the_templates_ids(world, vlm, family):
    folder, renderer = vlm(family), renderer_of(vlm(family))
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    prompts = [Tokens(datum.tokens, datum.images) for datum in data_of(folder)]
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    plain = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        with prompt_images(model, trainer_for(world, folder).images, prompts) as inputs:
            logits = model(tokens, **plain | inputs).logits[:, -1]
        wanted = torch.cat([model(**each).logits[:, -1] for each in inputs_of(folder)])
    torch.testing.assert_close(logits, wanted, rtol=0, atol=TOLERANCE)
    last = (plain | inputs)["position_ids"][..., -1]
    assert (last == torch.tensor([len(prompt) - 1 + position_shift(prompt) for prompt in prompts])).all()
    for prompt, row in zip(prompts, ROWS, strict=True):
        written = renderer.tokenizer.apply_chat_template(row, return_dict=False)
        assert with_placeholders(prompt, renderer.vision, renderer.tokenizer) == written
