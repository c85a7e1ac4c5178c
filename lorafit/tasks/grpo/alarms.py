"""Warnings about a GRPO run that goes on but learns badly, or not at all."""

import logging
from dataclasses import dataclass

from lorafit.plan.plan import Plan

log = logging.getLogger(__name__)

HIGH_KL = 0.01  # rounding in bf16 gives about a tenth of this
IDLE_STEPS = 5


@dataclass
class Alarms:
    plan: Plan
    kl_limit: float = HIGH_KL
    idle_steps: int = 0
    has_learnt: bool = False

    def check(self, step: int, grad_norm: float, metrics: dict[str, float]) -> None:
        if metrics["rollout_kl"] > self.kl_limit:
            self.kl_limit = 4 * metrics["rollout_kl"]  # again only if it gets much worse
            log.warning(
                "Step %d: rollout_kl is %.3g, so the sampler's policy is far from the trainer's. %s",
                *(step, metrics["rollout_kl"], self._likely_cause()),
            )
        self.has_learnt |= grad_norm > 0  # after that, equal rewards may only mean that the task is solved
        self.idle_steps += not self.has_learnt
        if self.idle_steps == IDLE_STEPS and not self.has_learnt:
            log.warning(
                "Step %d: %d steps have given no gradient. Every group's rewards were equal, or its completions "
                "masked; %.0f%% are cut off at rollout.max_new_tokens. The samples are in rollouts/.",
                *(step, IDLE_STEPS, 100 * metrics["truncated_fraction"]),
            )

    def _likely_cause(self) -> str:
        config, causes = self.plan.config, []
        if self.plan.merge_lora and (self.plan.dtype == "bfloat16" or config.rollout.servers):
            causes.append("Merging into 16-bit weights adds rounding noise: try rollout.merge_lora=false.")
        if config.model.quantize == "fp8":
            causes.append("With model.quantize=fp8 the trainer also rounds activations, and the sampler does not.")
        if config.rollout.overlap:
            causes.append("With rollout.overlap, samples are a step old: try a lower optimizer.lr.")
        return " ".join(causes) or "Check that the sampler holds the same model, at the same precision."
