"""The check, at the start of a run, that a sync makes the sampler serve what the trainer holds.

A fresh adapter changes nothing and a step changes little, so a broken sync would otherwise look like a working one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafit.adapters.init import initial_adapter
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.grpo import RolloutConfig
from lorafit.config.schema import Config
from lorafit.data.example import Example
from lorafit.data.prompts import Prompt
from lorafit.errors import RunError
from lorafit.rl.samples import as_example
from lorafit.rollout.policy import Policy
from lorafit.rollout.protocol import Request

PROMPTS, PROMPT_TOKENS, COMPLETIONS, NEW_TOKENS = 4, 48, 3, 12  # for each engine
# The update is doubled until it moves a token's log-prob by NOISE_MULTIPLE times what sampler and trainer differ by
# anyway, but within these bounds. The sampler may then miss by TOLERANCE of that move.
NOISE_MULTIPLE, LEAST_MOVE, MOST_MOVE, DOUBLINGS = 20, 0.1, 3.0, 9
TOLERANCE = 1 / 3
QUANTISED_TOLERANCE = 3 / 4  # the sampler has another base than the trainer; a skipped sync still misses by the whole


@dataclass(frozen=True)
class _Probe:
    examples: list[Example]
    engine: Tensor  # that sampled each token
    sampled: Tensor
    logprobs: Tensor  # the trainer's

    def distance(self, other: Tensor) -> Tensor:
        """Of other log-probs from the trainer's: the mean over each engine's tokens."""
        return self.engine.bincount((other - self.logprobs).abs()) / self.engine.bincount()


def check_sync(policy: Policy, prompts: Sequence[Prompt], config: Config) -> None:
    """Sync a large update, then undo it; every engine must follow both times. The adapter ends as it began."""
    trainer, rollout = policy.trainer, config.rollout
    tolerance = QUANTISED_TOLERANCE if config.model.quantize else TOLERANCE

    def move(probe: _Probe, other: Tensor) -> Tensor:
        return probe.distance(trainer.logprobs(probe.examples, adapter=other, temperature=rollout.temperature))

    def require_followed(what: str, previous: Tensor) -> None:
        probe = _probe(policy, prompts, rollout)
        for miss, moved in zip(probe.distance(probe.sampled), move(probe, previous), strict=True):
            if not miss < tolerance * moved:
                raise RunError(
                    f"{what} moved the trainer's log-probs by {moved:.2g} a token, and after a sync the sampler's were "
                    f"{miss:.2g} away from them, so it does not serve the policy being trained. Check that it holds "
                    "the same base model, unmodified, and takes adapters on these modules; or change "
                    "rollout.merge_lora."
                )

    original, before = trainer.snapshot(), _probe(policy, prompts, rollout)
    large = (NOISE_MULTIPLE * before.distance(before.sampled).mean()).clamp(LEAST_MOVE, MOST_MOVE)
    trainer.load_adapter(_random_adapter(trainer.spec))
    trial = trainer.snapshot()
    for _ in range(DOUBLINGS):
        if move(before, trial).mean() >= large:
            break
        trial = original.lerp(trial, 2.0)
    trainer.restore(trial)
    require_followed("A trial update", previous=original)
    trainer.restore(original)
    require_followed("Undoing a trial update", previous=trial)


def _probe(policy: Policy, prompts: Sequence[Prompt], rollout: RolloutConfig) -> _Probe:
    engines, limit = policy.sampler.engines, min(NEW_TOKENS, rollout.max_new_tokens)
    chosen = [prompts[n // engines % len(prompts)].tokens[-PROMPT_TOKENS:] for n in range(PROMPTS * engines)]
    requests = [Request(tokens, COMPLETIONS, limit, n, rollout.temperature) for n, tokens in enumerate(chosen)]
    with policy.serving():
        groups = policy.sample(requests)
    examples = [as_example(chosen[n], completion) for n, group in enumerate(groups) for completion in group]
    tokens = [(n % engines, value) for n, group in enumerate(groups) for each in group for value in each.logprobs]
    engine, sampled = map(torch.tensor, zip(*tokens, strict=True))
    return _Probe(examples, engine, sampled, policy.trainer.logprobs(examples, temperature=rollout.temperature))


def _random_adapter(spec: AdapterSpec) -> Iterator[tuple[str, Tensor]]:
    """The same on every rank. It adds a few percent of its input's size to each projection's output."""
    generator = torch.Generator().manual_seed(0)
    sizes = {site.b_name: 0.1 / (site.scale * math.sqrt(site.rank)) for site in spec.sites.values()}
    for name, tensor in initial_adapter(spec, "kaiming", seed=0):
        yield name, tensor.normal_(std=sizes[name], generator=generator) if name in sizes else tensor
