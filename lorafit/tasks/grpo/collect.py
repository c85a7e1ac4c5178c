"""From prompts to scored groups."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched, chain

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.order import Order
from lorafit.data.prompts import Prompt, column_names
from lorafit.engine.adapter import Policy
from lorafit.engine.datum import Datum
from lorafit.engine.engine import Engine
from lorafit.engine.sampler import Sampler
from lorafit.errors import RunError
from lorafit.runs.folder import RunFolder
from lorafit.sampling.protocol import Request
from lorafit.tasks.grpo.rewards.attempt import Attempt
from lorafit.tasks.grpo.rewards.reasoning import opens_reasoning
from lorafit.tasks.grpo.rewards.scorer import Scorer
from lorafit.tasks.grpo.samples import Group, Sample
from lorafit.tasks.grpo.stopwatch import Stopwatch
from lorafit.tasks.grpo.text import completion_texts

log = logging.getLogger(__name__)

TRAINING, HELD_OUT = range(2)  # streams of seeds
WARNINGS = 3
DIVERGED = "The policy has diverged: its log-probs are not finite. Try a lower optimizer.lr."
PROMPT_END = 16  # tokens, enough for the tag with which a template opens the reasoning


class Collector:
    def __init__(self, config: Config, engine: Engine, prompts: Iterable[Prompt], shares_engine: bool = False) -> None:
        """Imports the rewards, and checks them against the columns of these prompts."""
        self.config, self.engine = config, engine
        self.stopwatch = Stopwatch()
        first = next(prompts := iter(prompts))
        tokens, columns = first.tokens[-PROMPT_END:] + first.tokens[-1:], column_names(chain([first], prompts))
        self._probe = Datum(tokens, np.ones(len(tokens))) if shares_engine else None
        self._scorer = Scorer(config.grpo, columns, RunFolder(config.output_dir).logs / "rewards.log")
        self._warned = 0

    def close(self) -> None:
        self._scorer.close()

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[Sampler]:
        """`policy.serving()`, with its start and its end timed."""
        with ExitStack() as stack:
            with self.stopwatch.phase("sync"):
                self._require_finite(policy)
                sampler = stack.enter_context(policy.serving())
            yield sampler
            with self.stopwatch.phase("sync"):
                stack.close()

    def training_groups(
        self, sampler: Sampler, prompts: Sequence[Prompt], position: int, wanted: int, more_rounds: int
    ) -> list[Group]:
        """Groups for the prompts from `position` on, in up to `more_rounds` more until `wanted` of them have signal."""
        order = Order(len(prompts), self.config.train.seed, self.config.data.shuffle)
        groups: list[Group] = []
        count = wanted
        for _ in range(1 + more_rounds):
            first = position + len(groups)
            chosen = [prompts[index] for index in order.indices(first, count)]
            groups += self._groups(sampler, chosen, self.config.grpo.group_size, TRAINING, first)
            found = sum(group.has_signal for group in groups)
            if found >= wanted:
                break
            count = min(math.ceil((wanted - found) * len(groups) / found), wanted) if found else wanted
        return self._checked(groups)

    def held_out_groups(self, policy: Policy, prompts: Sequence[Prompt]) -> list[Group]:
        """One completion each, with the same seeds every time, so that a difference is the policy's."""
        self._require_finite(policy)
        with policy.serving() as sampler:
            return self._checked(self._groups(sampler, list(prompts), 1, HELD_OUT, 0))

    def _require_finite(self, policy: Policy) -> None:
        """A vLLM that has computed NaN goes on giving it with sound weights, which would fail a sweep's next point."""
        if self._probe and not policy.logprobs([self._probe])[0].isfinite().all():
            raise RunError(DIVERGED)

    def _groups(self, sampler: Sampler, prompts: Sequence[Prompt], size: int, stream: int, first: int) -> list[Group]:
        rollout, stop = self.config.rollout, tuple(self.config.rollout.stop)
        requests = [
            Request(prompt.tokens, size, rollout.max_new_tokens, self._seed(stream, n), rollout.temperature, stop)
            for n, prompt in enumerate(prompts, first)
        ]
        with self.stopwatch.phase("sample"):
            completions = [completion for group in sampler.sample(requests) for completion in group]
        if not all(math.isfinite(sum(completion.logprobs)) for completion in completions):
            raise RunError(DIVERGED)
        with self.stopwatch.phase("reward"):
            texts = completion_texts(self.engine.tokenizer, [c.tokens for c in completions], self.engine.stop_ids, stop)
            asked = [prompt for prompt in prompts for _ in range(size)]
            scores = self._scorer.score(list(map(self._attempt, asked, texts, [c.tokens for c in completions])))
        samples = batched(map(Sample, completions, texts, scores), size)
        return [Group(prompt.text, prompt.tokens, list(some)) for prompt, some in zip(prompts, samples, strict=True)]

    def _attempt(self, prompt: Prompt, text: str, tokens: list[int]) -> Attempt:
        is_opened = opens_reasoning(self.engine.tokenizer.decode(prompt.tokens[-PROMPT_END:]))
        asked, replies = [{"role": "user", "content": prompt.text}], [{"role": "assistant", "content": text}]
        return Attempt(prompt.columns, prompt.text, text, asked, replies, tokens, is_opened)

    def _seed(self, stream: int, position: int) -> int:
        return int(np.random.SeedSequence([self.config.train.seed, stream, position]).generate_state(1)[0])

    def _checked(self, groups: list[Group]) -> list[Group]:
        failures = Counter(sample.score.failure for group in groups for sample in group.samples)
        scored = failures.pop(None, 0)
        if not failures:
            return groups
        failed, [(reason, _)] = failures.total(), failures.most_common(1)
        if not scored:
            raise RunError(f"grpo.reward failed for all {failed} completions: {reason}")
        if self._warned < WARNINGS:
            self._warned += 1
            log.warning("%d of %d completions are left out (see reward_failures): %s", failed, failed + scored, reason)
        return groups
