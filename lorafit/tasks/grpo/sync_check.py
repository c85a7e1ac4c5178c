"""The check, at the start of a run, that a sync makes the sampler serve what the trainer holds.

A fresh adapter changes nothing and a step changes little, so a broken sync would otherwise look like a working one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafit.config.schema import Config
from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt
from lorafit.engine.adapter import Adapter
from lorafit.errors import RunError
from lorafit.sampling.protocol import Request
from lorafit.tasks.grpo.batch import as_datum

PROMPTS, PROMPT_TOKENS, COMPLETIONS, NEW_TOKENS = 4, 48, 3, 12  # for each engine
# The update is doubled until it moves a token's log-prob by NOISE_MULTIPLE times what sampler and trainer differ by
# anyway, but within these bounds. The sampler may then miss by TOLERANCE of that move.
NOISE_MULTIPLE, LEAST_MOVE, MOST_MOVE, DOUBLINGS = 20, 0.1, 3.0, 9
TOLERANCE = 1 / 3


@dataclass(frozen=True)
class _Probe:
    """Samples of one adapter."""

    data: list[Datum]
    temperature: float
    engine: Tensor  # that sampled each token
    logprobs: Tensor  # the trainer's
    sampled: Tensor

    @classmethod
    def of(cls, adapter: Adapter, prompts: Sequence[Prompt], config: Config) -> "_Probe":
        limit, temperature = min(NEW_TOKENS, config.rollout.max_new_tokens), config.rollout.temperature
        with adapter.serving() as sampler:
            engines = sampler.engines
            chosen = [prompts[n // engines % len(prompts)].tokens[-PROMPT_TOKENS:] for n in range(PROMPTS * engines)]
            groups = sampler.sample(
                [Request(each, COMPLETIONS, limit, n, temperature) for n, each in enumerate(chosen)]
            )
        data = [as_datum(chosen[n], completion) for n, group in enumerate(groups) for completion in group]
        tokens = [(n % engines, value) for n, group in enumerate(groups) for each in group for value in each.logprobs]
        engine, sampled = map(torch.tensor, zip(*tokens, strict=True))
        return cls(data, temperature, engine, torch.cat(adapter.logprobs(data, temperature=temperature)), sampled)

    def miss(self) -> Tensor:
        return self._distance(self.sampled)

    def move(self, other: Adapter) -> Tensor:
        return self._distance(torch.cat(other.logprobs(self.data, temperature=self.temperature)))

    def _distance(self, other: Tensor) -> Tensor:
        """Of other log-probs from the trainer's: the mean over each engine's tokens."""
        return self.engine.bincount((other - self.logprobs).abs()) / self.engine.bincount()


def check_sync(policy: Adapter, prompts: Sequence[Prompt], config: Config) -> None:
    """Sync a large update, then undo it; every engine must follow both times."""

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
