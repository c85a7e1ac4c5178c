"""GRPO and its variants: the loop, rollouts, advantages and rewards."""
