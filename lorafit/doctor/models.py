"""The tiny random models, and what they train from. Every rank and every machine draws the same numbers."""

import string
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafit.adapters.spec import AdapterSpec
from lorafit.data.datum import Datum
from lorafit.doctor.checks import MODELS

STEPS = 3
LONG = 1100  # enough for a GPU to take another attention kernel than it does for short examples


def save_model(name: str, folder: Path) -> None:
    """Its weights are bf16 numbers, so that every dtype has the same base."""
    model, random = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name])), np.random.default_rng(0)
    for key, tensor in model.state_dict().items():
        # Large weights and uneven norms, so that a wrong head order or a skipped tensor shows.
        tensor.copy_(torch.from_numpy(random.normal("norm" in key, 0.07, tensor.shape)))
    model.bfloat16().save_pretrained(folder)
    _character_tokenizer().save_pretrained(folder)


def random_adapter(spec: AdapterSpec) -> dict[str, Tensor]:
    """With a non-zero B: a zero one hides most faults."""
    random = np.random.default_rng(1)
    return {name: torch.from_numpy(random.normal(0, 0.04, shape)).float() for name, shape in spec.shapes().items()}


def random_batches(long: bool) -> list[list[Datum]]:
    """Each has uneven lengths, and three examples that share a prompt."""
    random, vocabulary, batches = np.random.default_rng(2), MODELS["dense"]["vocab_size"], []
    for _ in range(STEPS):
        lengths = [*random.integers(4, 40, size=6), *[LONG] * long]
        prompt, rows = random.integers(vocabulary, size=21), [random.integers(vocabulary, size=n) for n in lengths]
        rows[:3] = [np.append(prompt, row) for row in rows[:3]]
        batches.append([Datum(row, np.arange(len(row)) >= len(row) // 3) for row in rows])
    return batches


def _character_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel({text: n for n, text in enumerate(["</s>", *string.printable])}, "</s>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)
