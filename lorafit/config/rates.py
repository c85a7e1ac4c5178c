"""The learning rate of a recipe that names none."""

# The fit that tinker-cookbook publishes with "LoRA Without Regret": 5e-4 at a hidden size of 2000, falling with width
# by a power for each family. Families that it did not fit take the flatter of its two powers.
RATE, WIDTH = 5e-4, 2000
POWERS = {"llama": 0.781}
OTHER_POWER = 0.0775
# At this width, DPO's gives that cookbook's 1e-5, and distillation's its 1e-4.
FACTORS = {"sft": 1, "grpo": 0.1, "dpo": 0.02, "distill": 0.2}


def default_lr(task: str, family: str | None, hidden: int | None) -> float:
    rate = RATE * (WIDTH / (hidden or WIDTH)) ** POWERS.get(family or "", OTHER_POWER)
    return float(f"{rate * FACTORS[task]:.1e}")
