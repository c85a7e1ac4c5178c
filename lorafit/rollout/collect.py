"""From prompts to scored groups. Call it while the Policy is serving."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

import numpy as np

from lorafit.config.grpo import GrpoConfig
from lorafit.config.schema import Config
from lorafit.data.mixture import Splits
from lorafit.data.order import Order
from lorafit.data.prompts import Prompt, column_names
from lorafit.data.template import stop_token_ids
from lorafit.errors import RunError
from lorafit.models.tokenizer import Tokenizer
from lorafit.rl.rewards.function import Keywords
from lorafit.rl.rewards.scorer import Scorer
from lorafit.rl.samples import Group, Sample, Score
from lorafit.rollout.policy import Policy
from lorafit.rollout.protocol import Request
from lorafit.rollout.text import completion_texts
from lorafit.world import World

log = logging.getLogger(__name__)

type Scoring = Callable[[Sequence[Keywords]], list[Score]]

TRAINING, HELD_OUT = range(2)  # streams of seeds
WARNINGS = 3


@contextmanager
def open_scoring(world: World, grpo: GrpoConfig, data: Splits[Prompt]) -> Iterator[Scoring]:
    """The rewards are imported and checked here, and run on rank 0's machine."""
    rows = (prompt for split in (data.train, data.eval or ()) for prompt in split)
    with closing(Scorer(grpo, column_names(rows))) if world.is_leader else nullcontext() as scorer:
        world.any(False)
        yield lambda calls: world.on_leader(lambda: scorer.score(calls) if scorer else [])


@dataclass
class Collector:
    config: Config
    policy: Policy
    score: Scoring
    tokenizer: Tokenizer
    _warned: int = field(default=0, init=False)

    def training_groups(self, prompts: Sequence[Prompt], position: int, wanted: int, more_rounds: int) -> list[Group]:
        """Groups for the prompts from `position` on, in up to `more_rounds` more until `wanted` of them have signal."""
        order = Order(len(prompts), self.config.train.seed, self.config.data.shuffle)
        groups: list[Group] = []
        count = wanted
        for _ in range(1 + more_rounds):
            first = position + len(groups)
            chosen = [prompts[index] for index in order.indices(first, count)]
            groups += self._groups(chosen, self.config.grpo.group_size, TRAINING, first)
            found = sum(group.has_signal for group in groups)
            if found >= wanted:
                break
            count = min(math.ceil((wanted - found) * len(groups) / found), wanted) if found else wanted
        return self._checked(groups)

    def held_out_groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        """One completion each, with the same seeds every time, so that a difference is the policy's."""
        return self._checked(self._groups(list(prompts), 1, HELD_OUT, 0))

    def _groups(self, prompts: Sequence[Prompt], size: int, stream: int, first: int) -> list[Group]:
        rollout, stop = self.config.rollout, tuple(self.config.rollout.stop)
        requests = [
            Request(prompt.tokens, size, rollout.max_new_tokens, self._seed(stream, n), rollout.temperature, stop)
            for n, prompt in enumerate(prompts, first)
        ]
        completions = [completion for group in self.policy.sample(requests) for completion in group]
        with self.policy.stopwatch.phase("reward"):
            texts = completion_texts(self.tokenizer, [c.tokens for c in completions], self._stop_ids, stop)
            asked = [prompt for prompt in prompts for _ in range(size)]
            scores = self.score(
                [p.columns | {"prompt": p.text, "completion": t} for p, t in zip(asked, texts, strict=True)]
            )
        samples = batched(map(Sample, completions, texts, scores), size)
        return [Group(prompt.text, prompt.tokens, list(some)) for prompt, some in zip(prompts, samples, strict=True)]

    @cached_property
    def _stop_ids(self) -> list[int]:
        return stop_token_ids(self.tokenizer, self.config.model)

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
