"""Checks that a run which samples is sound: one of the sampler's sync at the start, and others as it goes on."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorafit.backends.protocol import StepResult
from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt
from lorafit.data.tokens import Tokens
from lorafit.engine.adapter import Adapter
from lorafit.errors import RunError
from lorafit.rl.episode import Episode
from lorafit.run import Run
from lorafit.sampling.protocol import Request

log = logging.getLogger(__name__)

PROMPT_TOKENS = 48  # enough to fill blocks of a prefix cache
# Each engine's prompts, the completions of each, and their tokens. Only bf16 has rounding errors to average out.
PROBE_SIZES = {"bfloat16": (4, 3, 12), "float32": (1, 6, 5)}
# The update is doubled until it moves a token's log-prob by NOISE_MULTIPLE times what sampler and trainer differ by
# anyway, but within these bounds. The sampler may then miss by TOLERANCE of that move.
NOISE_MULTIPLE, LEAST_MOVE, MOST_MOVE, DOUBLINGS = 20, 0.1, 3.0, 9
TOLERANCE = 1 / 3
HIGH_KL = 0.01  # Rounding in bf16 gives about a tenth of this.
IDLE_STEPS = 5
CHECKED_EPISODES, CHECKED_TOKENS = 4, 32  # for each engine, and of each episode


@dataclass(frozen=True)
class _Probe:
    """A few completions of one adapter, with the sampler's log-probs and the trainer's."""

    data: list[Datum]
    temperature: float
    engine: Tensor  # the number of the engine that sampled each token
    logprobs: Tensor  # the trainer's
    sampled: Tensor

    @classmethod
    def of(cls, adapter: Adapter, run: Run) -> "_Probe":
        prompts, completions, limit = PROBE_SIZES[run.engine.plan.dtype]
        limit, temperature = min(limit, run.config.rollout.max_new_tokens), run.config.rollout.temperature
        with adapter.serving() as sampler:
            engines = sampler.engines
            ends = [last_tokens(run.rows[n % len(run.rows)], PROMPT_TOKENS) for n in range(prompts)]
            chosen = [tokens for tokens in ends for _ in range(engines)]
            requests = [
                Request(tokens, completions, limit, n, temperature, engine=n % engines)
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


def last_tokens(prompt: Prompt, count: int) -> list[int]:
    """Return the end of a prompt, as plain text: it stops short of any image."""
    tokens = Tokens(prompt.tokens)
    return list(tokens[max([len(tokens) - count, 0, *(span.stop for span in tokens.images)]) :] or tokens[:1])


def check_sync(run: Run) -> None:
    """Raise RunError unless the sampler serves what the trainer holds. Call it once, before the first step.

    A new adapter changes nothing and a step changes little, so a broken sync would look like a working one. So this
    syncs a large update and then undoes it, and every engine of the sampler must follow both times.
    """
    policy = run.adapter

    def require_followed(what: str, previous: Adapter, current: Adapter) -> None:
        probe = _Probe.of(current, run)
        for miss, moved in zip(probe.miss(), probe.move(previous), strict=True):
            if not miss < TOLERANCE * moved:
                raise RunError(
                    f"{what} moved the trainer's log-probs by {moved:.2g} a token, and after a sync the sampler's were "
                    f"{miss:.2g} away from them, so it does not serve the policy being trained. Check that it holds "
                    "the same base model, unmodified, and takes adapters on these modules; or change "
                    "rollout.merge_lora."
                )

    with _large_update(policy, _Probe.of(policy, run)) as trial:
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


class SamplerCheck:
    """Measures `sampler_kl`: how far sampled tokens are from the trainer at the very weights that sampled them.

    Under `rollout.overlap`, `rollout_kl` also counts their age. A version's tokens may come back only after the
    adapter has moved on, so one version at a time is kept as a frozen copy until they do.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._kept: tuple[str, Adapter, int] | None = None  # a version, its weights, and their step

    def measure(self, version: str | None, episodes: Sequence[Episode]) -> dict[str, float]:
        """`version` names the adapter's present weights, if the sampler was given those."""
        run, metrics = self._run, dict[str, float]()
        if self._kept:
            metrics = self._compare(*self._kept[:2], episodes)
            if metrics or run.step - self._kept[2] >= run.config.rollout.overlap:
                self.close()
        if version and not metrics and (metrics := self._compare(version, run.adapter, episodes)):
            return metrics
        if version and not self._kept:
            self._kept = version, run.adapter.copy(), run.step
        return metrics

    def close(self) -> None:
        if self._kept:
            self._kept[1].close()
        self._kept = None

    def _compare(self, version: str, weights: Adapter, episodes: Sequence[Episode]) -> dict[str, float]:
        if not (data := list(_first_tokens_of(version, episodes))):
            return {}
        ours = torch.cat(weights.logprobs(data, temperature=self._run.config.rollout.temperature)).double()
        log_ratio = ours - torch.from_numpy(np.concatenate([datum.inputs["sampled"] for datum in data]))
        return {"sampler_kl": (log_ratio.expm1() - log_ratio).mean().item()}


def _first_tokens_of(version: str, episodes: Iterable[Episode]) -> Iterator[Datum]:
    """Yield the start of what this version sampled in a few episodes of each engine."""
    counts: Counter[int] = Counter()
    for episode in episodes:
        if counts[episode.engine] < CHECKED_EPISODES and version in (versions := episode.versions):
            counts[episode.engine] += 1
            is_own = np.array(versions) == version
            data = episode.datums(is_own & (is_own.cumsum() <= CHECKED_TOKENS), sampled=episode.sampled_logprobs)
            datum = next(each for each in data if each.target_count)
            end = np.flatnonzero(datum.is_target)[-1] + 1
            yield Datum(Tokens(datum.tokens, datum.images)[:end], datum.weights[:end], datum.inputs)


class Alarms:
    """Warns about a run that goes on but learns badly, or not at all."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._kl_limit = HIGH_KL
        self._idle_steps = 0
        self._has_learnt = False

    def check(self, result: StepResult, metrics: Mapping[str, float]) -> None:
        """Call it after each step of the `policy` loss, with the metrics that the step was given."""
        name = "sampler_kl" if self._run.config.rollout.overlap else "rollout_kl"
        step, kl = self._run.step, {**result.metrics, **metrics}.get(name, 0.0)  # A step may have none.
        if kl > self._kl_limit:
            self._kl_limit = 4 * kl  # The warning comes again only if it gets much worse.
            log.warning(
                "Step %d: %s is %.3g, so the sampler's policy is far from the trainer's. %s",
                *(step, name, kl, self._likely_cause()),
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
        return " ".join(causes) or "Check that the sampler holds the same model, at the same precision."
