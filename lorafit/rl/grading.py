"""Has a policy answer held-out prompts and scores the answers, as the recipe's `eval` section says."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, chain, count, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import fmean
from typing import Any

from lorafit.config.schema import Config
from lorafit.config.tasks import GrpoConfig
from lorafit.data.chat.images import as_parts, images_of
from lorafit.data.prompts import Prompt, column_names
from lorafit.engine.adapter import Policy
from lorafit.engine.sampler import Sampler, gather
from lorafit.errors import RunError
from lorafit.models.image import Image
from lorafit.rl.dialogue import EpisodeRunner, derived_seed
from lorafit.rl.episode import Episode, Group
from lorafit.rl.reward_function import TrainerState
from lorafit.rl.rewards import Rewards
from lorafit.runs.score import Scores

HELD_OUT = 1  # a stream of seeds
KIND = "held-out "  # the word for these episodes in a message
EPISODES_AT_ONCE = 1024  # Only so many answers are in memory, for each engine.
MOST_PARTS = 40  # A reward's parts may differ from row to row, as JSON's fields do. The commonest are kept.
PROBES, PROBE_DISTANCE = 4, 0.3  # Rounding moves a log-prob by a few hundredths, and other weights by far more.


@dataclass(frozen=True)
class Grader:
    config: Config
    rewards: Rewards
    logs: Path

    @classmethod
    @contextmanager
    def open(cls, config: Config, prompts: Iterable[Prompt], logs: Path) -> Iterator["Grader"]:
        """Load the rewards, and refuse any that cannot score these prompts. It needs no model."""
        key = "eval.reward" if config.eval.reward else "grpo.reward"
        with closing(Rewards(config.for_answers().grpo, column_names(prompts), logs / "rewards.log", key)) as rewards:
            yield cls(config, rewards, logs)

    def scores(self, policy: Policy, prompts: Iterable[Prompt], state: TrainerState, may_all_fail: bool) -> Scores:
        """Return each prompt's reward and its parts.

        A policy whose every answer crashes the reward scores 0, if the reward still scores an earlier answer.
        `may_all_fail` spares it that check, as for an untrained model.
        """
        with self.answering(policy, prompts, state, may_all_fail) as checked_scores:
            pass
        return checked_scores()

    @contextmanager
    def answering(
        self,
        policy: Policy,
        prompts: Iterable[Prompt],
        state: TrainerState,
        may_all_fail: bool,
        keep: Callable[[Group], None] = lambda group: None,
    ) -> Iterator[Callable[[], Scores]]:
        """The policy answers in the background until the block ends, so several can answer at once.

        Each group of answers goes to `keep`, and is then dropped. The function that the block gives returns `scores`.
        It runs the trainer, so call it once every block has ended.
        """
        config, renderer, probes = self.config.for_answers(), policy.renderer, list[Episode]()
        if not config.rollout.states("stop"):
            config = config.changed(rollout={"stop": renderer.prompting.stop})
        first = next(rest := iter(prompts))
        tools, log_file = first.conversation.tools, self.logs / "tools.log"
        runner = EpisodeRunner(config, renderer, tools, log_file, self.rewards.reads_environments)

        def checked_scores() -> Scores:
            if probes:
                _require_served(policy, probes, config.rollout.temperature or 1.0)
            return scores

        with ThreadPool(1) as thread, closing(runner), policy.serving() as sampler:
            groups = self._groups(runner, sampler, chain([first], rest), state, probes)
            result = thread.apply_async(self._summed_up, (groups, state, may_all_fail, keep))
            yield checked_scores
            scores = result.get()

    def _summed_up(
        self, groups: Iterable[Group], state: TrainerState, may_all_fail: bool, keep: Callable[[Group], None]
    ) -> Scores:
        rows: list[dict[str, float]] = []
        failures: list[str | None] = []

        def episodes() -> Iterator[Episode]:
            for group in groups:
                keep(group)
                rows.append(_row_scores(group))
                failures.extend(episode.failure for episode in group.episodes)
                yield from group.episodes

        metrics = summarize(self.config.for_answers().grpo, episodes())
        if not any(rows) or (all(failures) and not (may_all_fail or self.rewards.still_work(state, KIND))):
            raise self.rewards.all_failed(failures, KIND)
        counts = Counter(name for row in rows for name in row)
        parts = [name for name, _ in counts.most_common() if name.startswith("reward/")]
        dropped = set(parts if len(parts) == 1 else parts[MOST_PARTS:])  # A single part only repeats the reward.
        values = {name: [row.get(name) for row in rows] for name in counts if name not in dropped}
        return Scores(values, metrics={name: value for name, value in metrics.items() if name not in counts})

    def _groups(
        self,
        runner: EpisodeRunner,
        sampler: Sampler,
        prompts: Iterable[Prompt],
        state: TrainerState,
        probes: list[Episode],
    ) -> Iterator[Group]:
        """The seeds never change, so a change in the answers is the policy's. The first ones also go to `probes`."""
        size, seeds = self.config.eval.samples, (derived_seed(self.config.train.seed, HELD_OUT, n) for n in count())
        for chunk in batched(prompts, max(EPISODES_AT_ONCE * sampler.engines // size, 1)):
            played = runner.start(sampler, chunk, list(islice(seeds, len(chunk))), size)
            groups = gather(list(map(self.rewards.score_when_ended, played)))
            episodes = list(chain.from_iterable(groups))
            self.rewards.score_round(episodes, state, episodes, KIND)
            probes += [episode for episode in episodes if episode.turns][: PROBES - len(probes)]
            yield from (Group(prompt.text, answers) for prompt, answers in zip(chunk, groups, strict=True))


def _require_served(policy: Policy, episodes: Sequence[Episode], temperature: float) -> None:
    """A sampler that ignored the adapter would look like an adapter that had learnt nothing."""
    ours = policy.logprobs([datum for episode in episodes for datum in episode.datums()], temperature=temperature)
    theirs = [value for episode in episodes for value in episode.sampled_logprobs]
    pairs = zip(chain.from_iterable(each.tolist() for each in ours), theirs, strict=True)
    if not (distance := fmean(abs(one - other) for one, other in pairs)) < PROBE_DISTANCE:
        raise RunError(
            f"The sampler's log-probs are {distance:.2g} a token away from the trainer's, so its answers are not this "
            "model's. Check that it holds the same base model, unmodified; or change rollout.merge_lora."
        )


def _row_scores(group: Group) -> dict[str, float]:
    """Return the means over a prompt's answers. It is empty if none could be scored."""
    if not (scored := group.scored):
        return {}
    rewards, size = sorted(episode.reward or 0.0 for episode in scored), len(group.episodes)
    scores = {"reward": fmean(rewards)}
    if size > 1:
        tries = sorted({*(2**power for power in range(1, size.bit_length())), size})
        scores |= {f"pass@{k}": best_of_k(rewards, k) for k in tries if k <= len(rewards)}
    for name in dict.fromkeys(name for episode in scored for name in episode.reward_parts):
        scores[f"reward/{name}"] = fmean(each.reward_parts[name] for each in scored if name in each.reward_parts)
    return scores


def best_of_k(ascending: Sequence[float], k: int) -> float:
    """Return the mean, over all choices of `k` rewards, of the best one. For 0s and 1s that is the unbiased pass@k."""
    choices = math.comb(len(ascending), k)
    return math.fsum(reward * (math.comb(below, k - 1) / choices) for below, reward in enumerate(ascending))


def summarize(grpo: GrpoConfig, episodes: Iterable[Episode]) -> dict[str, float]:
    """Return the metrics of these episodes: their mean reward, length, failures and so on."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    failures = left_out = 0
    for episode in episodes:
        figures: dict[str, float] = {}
        if episode.reward is not None and grpo.has_rewards:
            figures = {"reward": episode.reward} | {f"reward/{name}": n for name, n in episode.reward_parts.items()}
        figures |= {"completion_length": episode.length, "truncated_fraction": episode.truncated}
        for name, value in (figures | (counts_of(episode) if grpo.is_interactive else {})).items():
            values[name].append(value)
        failures, left_out = failures + (episode.failure is not None), left_out + (episode.reward is None)
    if len(parts := [name for name in values if name.startswith("reward/")]) == 1:
        del values[parts[0]]
    metrics = {name: fmean(each) for name, each in values.items()}
    if grpo.has_rewards or grpo.tools:
        metrics |= {"reward_failures": failures} | ({"left_out": left_out} if failures else {})
    return metrics


def counts_of(episode: Episode) -> dict[str, int]:
    names = ("tool_calls", "tool_errors", "observations_cut")
    return {"turns": len(episode.turns)} | {name: getattr(episode, name) for name in names}


@lru_cache(maxsize=16)  # The episodes of a group have the same images.
def _thumbnail(image: Image) -> str:
    return image.thumbnail()


def as_line(episode: Episode, prompt: str, grpo: GrpoConfig) -> dict[str, Any]:
    """Return an episode as `rollouts/` and `answers.jsonl` keep it."""
    line: dict[str, Any] = {"prompt": prompt, "completion": episode.text}
    if grpo.has_rewards:
        line |= {"reward": episode.reward, "rewards": episode.reward_parts}
    if episode.reward_notes:
        line["notes"] = episode.reward_notes
    if grpo.has_rewards or grpo.tools:
        line["failure"] = episode.failure
    line |= {"tokens": episode.length, "truncated": episode.truncated}
    if images := images_of(episode.messages):
        line["images"] = list(map(_thumbnail, images))
        line["image_names"] = [image.name for image in images]
    messages = list(map(as_parts, episode.messages))
    return line | counts_of(episode) | {"messages": messages} if grpo.is_interactive else line
