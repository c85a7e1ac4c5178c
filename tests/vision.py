"""Tiny random models that take images, each with its processor and real chat template, and pictures to show them."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.tokenizer import byte_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3", "gemma4", "idefics3", "smolvlm")
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# For a wrong mask to show, the window is shorter than an image, and a layer follows each kind.
KINDS = ["sliding_attention", "full_attention", "full_attention"]
WINDOWED = {"layer_types": KINDS, "num_hidden_layers": 3, "sliding_window": 6}


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def _tokenizer(template, eos, special, added=(), **named):
    tokenizer = byte_tokenizer((TEMPLATES / f"{template}.jinja").read_text(), eos, [*special, *named.values()], added)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<bos>",
        eos_token=eos,
        pad_token="<bos>",
        chat_template=tokenizer.chat_template,
        extra_special_tokens=named,
    )


def _qwen(family):
    is_35 = family.startswith("qwen3_5")
    marks = {f"{name}_token_id": f"<|{name}|>" for name in ("vision_start", "vision_end")}
    marks |= {f"{name}_token_id": f"<|{name}_pad|>" for name in ("image", "video")}
    template = "qwen3_5_nothink" if is_35 else "qwen3_vl"
    tokenizer = _tokenizer(template, "<|im_end|>", ["<|im_start|>", *marks.values()], ["<think>", "</think>"])
    # A small theta, so that wrong positions show.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    text = {"rope_parameters": rope, "num_hidden_layers": 3} | (EXPERTS if family.endswith("moe") else {})
    if is_35:
        text |= {"rope_parameters": rope | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
        text |= {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 32}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    tower |= {"num_position_embeddings": 64, "deepstack_visual_indexes": [] if is_35 else [0, 1]}
    pixels = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 4096 * 4096}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**pixels), tokenizer, transformers.Qwen3VLVideoProcessor()
    )
    return processor, text, tower, {name: tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}


def _gemma3(_family):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("gemma3", "<end_of_turn>", ["<start_of_turn>"], **named)
    # As in Gemma's own vocabulary, a run of line breaks is one token.
    tokenizer.add_tokens([transformers.AddedToken("\n" * count, normalized=False) for count in (1, 2, 3, 4)])
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    outer = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=9)
    return (
        processor,
        WINDOWED,
        TOWER | {"image_size": 48, "patch_size": 8, "vision_use_head": False},
        outer | {"mm_tokens_per_image": 9},
    )


def _gemma4(_family):
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>", "video_token": "<|video|>"}
    tokenizer = _tokenizer("gemma4", "<turn|>", ["<|turn>", "<|channel>", "<channel|>"], **named)
    images = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    sound, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    text = WINDOWED | {"use_bidirectional_attention": "vision", "global_head_dim": 32, "pad_token_id": 0}
    text |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 256}
    tower["default_output_length"] = 70  # as published; vLLM reads it
    outer = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    return transformers.Gemma4Processor(sound, images, tokenizer, video), text, tower, outer


def _smolvlm(_family):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    special = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<global-img>", *tiles]
    tokenizer = _tokenizer("smolvlm", "<end_of_utterance>", special)
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    outer = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 0}
    tower = TOWER | {"image_size": 32, "patch_size": 8}
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4), {"model_type": "llama"}, tower, outer


def save_tiny_vlm(folder, family, **text_changes):
    """Write a model of one of FAMILIES, and return its folder."""
    parts = _qwen if family.startswith("qwen") else {"gemma3": _gemma3, "gemma4": _gemma4}.get(family, _smolvlm)
    processor, text, tower, outer = parts(family)
    processor.chat_template = processor.tokenizer.chat_template
    text = TEXT | text | {"eos_token_id": processor.tokenizer.eos_token_id} | text_changes
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **outer)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in name and name.endswith("weight") else 0.0, 0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def chat(*turns):
    """Messages in TRL's form, of the user and the assistant in turn. Each turn is a list of texts and images."""

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}

    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": list(map(part, turn))} for number, turn in enumerate(turns)]


def their_inputs(folder, messages, **options):
    """What transformers' own processor gives the model for these messages."""
    processor = AutoProcessor.from_pretrained(folder)
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)
