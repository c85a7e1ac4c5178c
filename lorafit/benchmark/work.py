"""The contenders' names, and the batches that they all train on. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum
from lorafit.data.sft import load_sft

UNSHARED = "lorafit-unshared"
# Each contender's own recipe keys.
CONTENDERS = {
    "lorafit": [],
    UNSHARED: ["train.share_prefixes=false"],
    "lorafit-fp8": ["model.quantize=fp8"],
    "floor": [],
    "peft": [],
    "liger": [],
    "unsloth": [],
}
PEERS = {"peft": ["peft"], "liger": ["peft", "liger_kernel"], "unsloth": ["unsloth"]}  # and the packages they need

# Median and log-normal spread of GSM8K's rows in SmolLM2's chat template, in tokens.
PROMPT, ANSWER = (86, 0.23), (114, 0.42)
# The same for a request and its call in OpenAI's drone data, whose system prompt lists the tools in 1,024 tokens.
REQUEST, CALL, TOOLS = (19, 0.25), (46, 0.15), 1024
TOOL_ROWS, ANSWERS = 32, 8


@dataclass(frozen=True)
class Work:
    name: str
    batches: list[list[Datum]]

    @property
    def tokens(self) -> float:
        """Real tokens in a step, on average."""
        return sum(len(example) for batch in self.batches for example in batch) / len(self.batches)


def long_sequence(vocab: int, tokens: int, batches: int) -> Work:
    """One sequence, in which every token is a target."""
    return _filled("long", vocab, tokens, batches, lambda _: (0, tokens))


def short_examples(vocab: int, tokens: int, batches: int) -> Work:
    """Examples of GSM8K's lengths."""
    return _filled("packs", vocab, tokens, batches, lambda random: (_draw(random, PROMPT), _draw(random, ANSWER)))


def mixed_lengths(vocab: int, tokens: int, batches: int) -> Work:
    """Long and short conversations together, with a median of a quarter of the step."""
    reply = (tokens / 4, 1)
    return _filled("mixed", vocab, tokens, batches, lambda random: (_draw(random, PROMPT), _draw(random, reply)))


def tool_calls(vocab: int, tokens: int, batches: int) -> Work:
    """Rows with one long system prompt, which is cut to half of `tokens` if it is longer."""
    random = np.random.default_rng(0)
    system = random.integers(vocab, size=min(TOOLS, tokens // 2))

    def row() -> Datum:
        prompt = np.concatenate([system, random.integers(vocab, size=_draw(random, REQUEST))])
        return _answered(prompt[: tokens - 1], random.integers(vocab, size=_draw(random, CALL)), tokens)

    return Work("tools", [[row() for _ in range(TOOL_ROWS)] for _ in range(batches)])


def answer_groups(vocab: int, tokens: int, batches: int) -> Work:
    """Imitate GRPO: prompts of GSM8K's lengths with several answers each, a prompt for every 1,024 of `tokens`."""
    random = np.random.default_rng(0)

    def group() -> list[Datum]:
        prompt = random.integers(vocab, size=min(_draw(random, PROMPT), tokens - 1))
        return [_answered(prompt, random.integers(vocab, size=_draw(random, ANSWER)), tokens) for _ in range(ANSWERS)]

    return Work("groups", [[row for _ in range(math.ceil(tokens / 1024)) for row in group()] for _ in range(batches)])


def real_rows(config: Config, batches: int) -> Work:
    """The first rows of `data.train`, in steps of `train.batch_size`."""
    rows, size = load_sft(config, Renderer.new(config)).train, config.train.batch_size
    first = (rows[n] for n in range(min(batches * size, len(rows))))
    return Work("rows", [list(batch) for batch in batched(first, size)])


UNRELATED = {"long": long_sequence, "packs": short_examples, "mixed": mixed_lengths}  # no two rows start alike
SYNTHETIC = UNRELATED | {"tools": tool_calls, "groups": answer_groups}


def _answered(prompt: np.ndarray, answer: np.ndarray, longest: int) -> Datum:
    tokens = np.concatenate([prompt, answer])[:longest]
    return Datum(tokens, np.arange(len(tokens)) >= len(prompt))


def _draw(random: np.random.Generator, median_and_spread: tuple[float, float]) -> int:
    median, spread = median_and_spread
    return math.ceil(random.lognormal(math.log(median), spread))


def _filled(
    name: str, vocab: int, tokens: int, batches: int, lengths: Callable[[np.random.Generator], tuple[int, int]]
) -> Work:
    """Make steps of exactly `tokens`, cutting the last example to fit. `lengths` draws a prompt's and an answer's."""
    random = np.random.default_rng(0)
    steps: list[list[Datum]] = [[] for _ in range(batches)]
    for step in steps:
        while (room := tokens - sum(map(len, step))) > 1:
            prompt, answer = lengths(random)
            size = min(prompt + answer, room)
            step.append(Datum(random.integers(vocab, size=size), np.arange(size) >= min(prompt, size - 1)))
    return Work(name, steps)
