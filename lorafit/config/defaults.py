"""The defaults that follow the model or the data. Each rule leaves a stated key as it is."""

import math
from dataclasses import dataclass
from typing import Any

from lorafit.config.schema import Config
from lorafit.errors import InputError

# The fit that tinker-cookbook publishes with "LoRA Without Regret": 5e-4 at a hidden size of 2000, falling with width
# by a power for each family. Families that it did not fit take the flatter of its two powers.
RATE, WIDTH = 5e-4, 2000
POWERS = {"llama": 0.781}
OTHER_POWER = 0.0775
# At this width, DPO's gives that cookbook's 1e-5, and distillation's its 1e-4. KTO's paper advises
# 2 to 10 times DPO's rate.
FACTORS = {"sft": 1, "grpo": 0.1, "dpo": 0.02, "kto": 0.1, "distill": 0.2}

SHORTEST_LENGTH, LENGTH_MULTIPLE = 2048, 256
# docs/sft.md has the study behind these three.
ENOUGH_STEPS, SMALLEST_BATCH, MOST_EPOCHS = 50, 2, 4
EVALUATIONS = 8
USUAL_ANSWER = 512  # tokens


@dataclass(frozen=True)
class Choice:
    key: str
    value: Any
    reason: str

    def applied_to(self, config: Config) -> Config:
        section, name = self.key.split(".")
        return config.changed(**{section: {name: self.value}})


def default_lr(task: str, family: str | None, hidden: int | None) -> float:
    rate = RATE * (WIDTH / (hidden or WIDTH)) ** POWERS.get(family or "", OTHER_POWER)
    return float(f"{rate * FACTORS[task]:.1e}")


def choose_length(config: Config, longest_row: int, context: int) -> Choice:
    """`longest_row` counts tokens, and in a task that samples it is the prompt alone. No card is considered."""
    replies = config.samples * (2 if config.grpo.is_interactive else 1)  # an episode needs a call and an answer
    needed = longest_row + replies * max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
    length = max(math.ceil(needed / LENGTH_MULTIPLE) * LENGTH_MULTIPLE, SHORTEST_LENGTH)
    if length > context:
        return Choice("data.max_length", context, "the model's context")
    longest = f"prompt ({longest_row:,} tokens) and its reply" if replies else f"row ({longest_row:,} tokens)"
    if config.grades_answers and not config.samples:
        longest = f"row, or held-out prompt with its answer ({longest_row:,} tokens)"
    return Choice("data.max_length", length, f"to hold the longest {longest}")


def choose_batch_size(config: Config, examples: int) -> Choice:
    """A model learns from a small file by more steps, and a smaller batch gives those at no cost."""
    usual = config.train.batch_size
    size = max(round(examples * config.train.epochs / ENOUGH_STEPS), SMALLEST_BATCH)
    if config.samples or config.train.steps or size >= usual:
        return Choice("train.batch_size", usual, "the usual batch")
    return Choice("train.batch_size", size, f"so that {examples:,} examples give nearer {ENOUGH_STEPS} steps")


def choose_epochs(config: Config, examples: int) -> Choice:
    steps = math.ceil(examples / config.train.batch_size)
    epochs = 1 if config.samples or config.train.steps else min(max(round(ENOUGH_STEPS / steps), 1), MOST_EPOCHS)
    return Choice("train.epochs", epochs, f"as one pass is {steps:,} step{'s' * (steps != 1)}")


def choose_eval_every(config: Config, examples: int) -> Choice:
    steps = config.steps_for(examples)
    every = math.ceil(steps / EVALUATIONS)
    return Choice("train.eval_every", every, f"to score the start and {math.ceil(steps / every)} of {steps:,} steps")


def choose_answer_length(longest_reference: int, least: int = USUAL_ANSWER) -> Choice:
    """The limit is generous, since cutting off a wordy base would flatter the adapter."""
    if 2 * longest_reference > least:
        return Choice("eval.max_new_tokens", 2 * longest_reference, "twice the longest reference")
    return Choice("eval.max_new_tokens", least, "enough for a wordy answer")


def choose_kto_weights(config: Config, desirable: int, undesirable: int) -> list[Choice]:
    """Give both labels the same total weight, as KTO's paper advises. By default the commoner label's is 1."""
    kto, counts = config.kto, {"desirable": desirable, "undesirable": undesirable}
    stated = {label: getattr(kto, f"{label}_weight") for label in counts if kto.states(f"{label}_weight")}
    if len(stated) < len(counts) and not all(counts.values()):
        raise InputError(
            f"data.train: every row is {max(counts, key=counts.__getitem__)}, and KTO learns by contrasting the two "
            "labels. Add rows of the other, or use `lorafit sft` for good replies alone. To train on these as they "
            "are, set kto.desirable_weight=1 kto.undesirable_weight=1."
        )
    total = next((weight * counts[label] for label, weight in stated.items()), max(counts.values()))
    reason = f"to balance {desirable:,} desirable and {undesirable:,} undesirable rows"
    return [Choice(f"kto.{label}_weight", total / counts[label], reason) for label in counts if label not in stated]
