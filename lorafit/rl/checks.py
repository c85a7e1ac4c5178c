"""Checks that a run which samples is sound: one of the sampler's sync at the start, and alarms after each step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafit.backends.protocol import StepResult
from lorafit.config.schema import Config
from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt
from lorafit.engine.adapter import Adapter
from lorafit.errors import RunError
from lorafit.run import Run
from lorafit.sampling.protocol import Request

log = logging.getLogger(__name__)

PROMPTS, PROMPT_TOKENS, COMPLETIONS, NEW_TOKENS = 4, 48, 3, 12  # for each engine
# The update is doubled until it moves a token's log-prob by NOISE_MULTIPLE times what sampler and trainer differ by
# anyway, but within these bounds. The sampler may then miss by TOLERANCE of that move.
NOISE_MULTIPLE, LEAST_MOVE, MOST_MOVE, DOUBLINGS = 20, 0.1, 3.0, 9
TOLERANCE = 1 / 3
HIGH_KL = 0.01  # Rounding in bf16 gives about a tenth of this.
IDLE_STEPS = 5


@dataclass(frozen=True)
class _Probe:
    """A few completions of one adapter, with the sampler's log-probs and the trainer's."""

    data: list[Datum]
    temperature: float
    engine: Tensor  # the number of the engine that sampled each token
    logprobs: Tensor  # the trainer's
    sampled: Tensor

    @classmethod
    def of(cls, adapter: Adapter, prompts: Sequence[Prompt], config: Config) -> "_Probe":
        limit, temperature = min(NEW_TOKENS, config.rollout.max_new_tokens), config.rollout.temperature
        with adapter.serving() as sampler:
            engines = sampler.engines
            chosen = [prompts[n // engines % len(prompts)].tokens[-PROMPT_TOKENS:] for n in range(PROMPTS * engines)]
            requests = [
                Request(tokens, COMPLETIONS, limit, n, temperature, engine=n % engines)
                for n, tokens in enumerate(chosen)
            ]
            groups = sampler.sample(requests)
        data = [
            Datum(prompt + completion.tokens, [0] * len(prompt) + [1] * len(completion.tokens))
            for prompt, group in zip(chosen, groups, strict=True)
            for completion in group
        ]
        tokens = [(n % engines, value) for n, group in enumerate(groups) for each in group for value in each.logprobs]
        engine, sampled = map(torch.tensor, zip(*tokens, strict=True))
        return cls(data, temperature, engine, torch.cat(adapter.logprobs(data, temperature=temperature)), sampled)

    def miss(self) -> Tensor:
        """Return how far the sampler is from the trainer."""
        return self._distance(self.sampled)

    def move(self, other: Adapter) -> Tensor:
        """Return how far another adapter is from this one, on the trainer."""
        return self._distance(torch.cat(other.logprobs(self.data, temperature=self.temperature)))

    def _distance(self, other: Tensor) -> Tensor:
        """Return the mean distance of these log-probs from the trainer's, for each engine."""
        return self.engine.bincount((other - self.logprobs).abs()) / self.engine.bincount()


def check_sync(run: Run) -> None:
    """Raise RunError unless the sampler serves what the trainer holds. Call it once, before the first step.

    A new adapter changes nothing and a step changes little, so a broken sync would look like a working one. So this
    syncs a large update and then undoes it, and every engine of the sampler must follow both times.
    """
    policy, prompts, config = run.adapter, run.rows, run.config

    def require_followed(what: str, previous: Adapter, current: Adapter) -> None:
        probe = _Probe.of(current, prompts, config)
        for miss, moved in zip(probe.miss(), probe.move(previous), strict=True):
            if not miss < TOLERANCE * moved:
                raise RunError(
                    f"{what} moved the trainer's log-probs by {moved:.2g} a token, and after a sync the sampler's were "
                    f"{miss:.2g} away from them, so it does not serve the policy being trained. Check that it holds "
                    "the same base model, unmodified, and takes adapters on these modules; or change "
                    "rollout.merge_lora."
                )

    with _large_update(policy, _Probe.of(policy, prompts, config)) as trial:
        require_followed("A trial update", policy, trial)
        require_followed("Undoing a trial update", trial, policy)


def _large_update(policy: Adapter, before: _Probe) -> Adapter:
    large = (NOISE_MULTIPLE * before.miss().mean()).clamp(LEAST_MOVE, MOST_MOVE)
    for doublings in range(DOUBLINGS):
        trial = policy.copy(noise=2**doublings)
        if before.move(trial).mean() >= large:
            return trial
        trial.close()
    return policy.copy(noise=2**DOUBLINGS)


class Alarms:
    """Warns about a run that goes on but learns badly, or not at all."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._kl_limit = HIGH_KL
        self._idle_steps = 0
        self._has_learnt = False

    def check(self, result: StepResult, metrics: Mapping[str, float]) -> None:
        """Call it after each step of the `policy` loss, with the metrics from `Rollouts.summarize`."""
        step, kl = self._run.step, result.metrics.get("rollout_kl", 0.0)  # A loss of the user's own may have none.
        if kl > self._kl_limit:
            self._kl_limit = 4 * kl  # The warning comes again only if it gets much worse.
            log.warning(
                "Step %d: rollout_kl is %.3g, so the sampler's policy is far from the trainer's. %s",
                *(step, kl, self._likely_cause()),
            )
        self._has_learnt |= result.grad_norm > 0  # After that, equal rewards may only mean that the task is solved.
        self._idle_steps += not self._has_learnt
        if self._idle_steps == IDLE_STEPS and not self._has_learnt:
            log.warning(
                "Step %d: %d steps have given no gradient. Every group's rewards were equal, or its completions "
                "masked; %.0f%% are cut off at rollout.max_new_tokens. The samples are in rollouts/.",
                *(step, IDLE_STEPS, 100 * metrics["truncated_fraction"]),
            )

    def _likely_cause(self) -> str:
        config, plan, causes = self._run.config, self._run.engine.plan, []
        if plan.merge_lora and (plan.dtype == "bfloat16" or config.rollout.servers):
            causes.append("Merging into 16-bit weights adds rounding noise: try rollout.merge_lora=false.")
        if config.model.quantize == "fp8":
            causes.append("With model.quantize=fp8 the trainer also rounds activations, and the sampler does not.")
        if config.rollout.overlap:
            causes.append("With rollout.overlap, samples are a step old: try a lower optimizer.lr.")
        return " ".join(causes) or "Check that the sampler holds the same model, at the same precision."
