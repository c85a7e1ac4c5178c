"""From prompts to scored groups, and what a run logs about them."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import chain, islice
from typing import Any, Self

from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt, column_names
from lorafit.engine.adapter import Policy
from lorafit.engine.sampler import Sampler, gather
from lorafit.errors import InputError, RunError
from lorafit.rl.checks import SamplerCheck, last_tokens
from lorafit.rl.dialogue import DIVERGED, EpisodeRunner, derived_seed
from lorafit.rl.episode import Episode, Group
from lorafit.rl.grading import HELD_OUT, KIND, Grader, as_line, summarize
from lorafit.rl.lookahead import Play, next_to_take
from lorafit.rl.reward_function import TrainerState
from lorafit.rl.rewards import Rewards
from lorafit.run import Run, Scores

TRAINING = 0  # a stream of seeds
PROBE_TOKENS = 16


class Rollouts:
    """Samples episodes and scores them, as the recipe's `rollout` and `grpo` sections say.

    Use it in a `with` block, which ends the processes of the rewards and tools. Open it before the first use of
    `run.adapter`, so that a reward that cannot work is refused before the model loads.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._config, grpo = run, run.config, run.config.grpo
        self._groups_sampled = run.position  # It numbers the seeds, so a resumed run goes on with the same ones.
        phases = ["sync", "sample", *["reward"] * grpo.has_rewards, *["teacher"] * bool(run.config.distill.teacher)]
        self._seconds = {f"{phase}_s": 0.0 for phase in phases}

        self._steps: dict[str, int] = {}  # the steps that the run had taken at each version of the weights

        # `collect` has one `serving` block for the whole run.
        self._block = ExitStack()
        self._sampler: Sampler | None = None
        self._served_step: int | None = None  # None while it is paused
        self._under_way: list[Play] = []  # groups that no rollout has taken yet
        self._to_repeat = [*run.unfinished]  # the positions of those that were under way at the checkpoint
        self._check, self._checked = SamplerCheck(run), dict[str, float]()
        self._counted_from: float | None = None  # the time at which the idle shares begin
        self._counted_busy = 0.0

        first = next(chain(run.rows, run.held_out))
        self._probe = Datum(last_tokens(first, PROBE_TOKENS) + first.tokens[-1:])
        with ExitStack() as stack:
            self._rewards = Rewards(grpo, column_names(chain(run.rows, run.held_out)), run.folder.logs / "rewards.log")
            stack.callback(self._rewards.close)
            tools, log_file = first.conversation.tools, run.folder.logs / "tools.log"
            keeps_attributes = self._rewards.reads_environments
            self._runner = EpisodeRunner(run.config, run.engine.renderer, tools, log_file, keeps_attributes)
            stack.pop_all()

    def collect(self, count: int | Callable[[list[Group | None]], int]) -> list[Group]:
        """Return `count` scored groups for the run's next rows, sampled from `run.adapter`.

        `count` may be a function of the groups so far, in which None stands for one whose rewards are not known yet.
        It is asked again whenever more is known, and further rows are started at once.

        With `rollout.overlap`, the groups of later steps are under way too, and the first to finish are returned.
        """
        run, rollout, size = self._run, self._config.rollout, self._config.train.batch_size
        never_stops = rollout.overlap and not rollout.colocate
        self._counted_from = self._counted_from or time.perf_counter()
        if never_stops:
            self._serve()
        taken: list[Play] = []
        while True:
            waited_for = _unfinished(taken + self._under_way)
            free = (count(list(map(self._known, taken))) if callable(count) else count) - len(taken)
            if free > 0 and (play := next_to_take(self._under_way, taken, free, run.step, size)):
                self._under_way.remove(play)
                taken.append(play)
            elif free <= 0 and all(play.is_settled for play in taken):
                break
            elif free <= 0 and all(play.scored.done() for play in taken):
                self._settle(taken, "")
            else:
                started = self._start_ahead(max(free, 0))
                (self._under_way if rollout.overlap else taken).extend(started)
                if not started:
                    self._wait(waited_for, taken + self._under_way)

        version = self._sampler.version if self._sampler and self._served_step == run.step else None
        if never_stops:
            self._under_way += self._start_ahead(0)
        else:
            with self.timed("sync"):
                self._pause()
        run.unfinished = self._to_repeat + [play.position for play in self._under_way]
        groups = [self._dated(play.group) for play in sorted(taken, key=lambda play: play.position)]
        if rollout.overlap:
            later = [play.group for play in self._under_way if play.scored.done()]
            with self.timed("train"):
                self._checked = self._check.measure(version, _episodes(groups + later))
        return groups

    def sample(
        self, policy: Policy | Sampler, prompts: Sequence[Prompt], *, earlier: Sequence[Group] = ()
    ) -> list[Group]:
        """Return a scored group of `grpo.group_size` episodes for each prompt.

        Give a policy, or the sampler of a `serving` block. To add to a rollout, give its groups as `earlier`: they
        come first in the result, and a failed episode then scores the worst reward of the whole.
        """
        if isinstance(policy, Policy):
            with self.serving(policy) as sampler:
                return self.sample(sampler, prompts, earlier=earlier)
        first, self._groups_sampled = self._groups_sampled, self._groups_sampled + len(prompts)
        plays = self._start(policy, prompts, range(first, first + len(prompts)), TRAINING)
        while waited_for := _unfinished(plays):
            self._wait(waited_for, plays)
        self._settle(plays, "", earlier)
        return [*earlier, *(self._dated(play.group) for play in plays)]

    def sample_held_out(self, policy: Policy) -> list[Group]:
        """Return one scored episode for each held-out prompt, sampled as in training. The seeds never change."""
        with self._evaluating(policy), policy.serving() as sampler:
            plays = self._start(sampler, self._run.held_out, range(len(self._run.held_out)), HELD_OUT)
            gather([play.scored for play in plays])
            self._settle(plays, KIND)
        return [play.group for play in plays]

    def evaluate(self, policy: Policy) -> Scores:
        """Return the policy's reward on each held-out prompt, as the `eval` section says: by default greedily."""
        with self._evaluating(policy):
            if self._run.grade:
                return self._run.grade(policy)
            grader = Grader(self._config, self._rewards, self._run.folder.logs)
            state = TrainerState(self._run.step, self._run.steps)
            return grader.scores(policy, self._run.held_out, state, may_all_fail=not self._run.step)

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[Sampler]:
        """Open `policy.serving()`, and count the time of its start and its end as `sync_s`."""
        with ExitStack() as stack:
            with self.timed("sync"):
                self._require_finite(policy)
                sampler = stack.enter_context(policy.serving())
            self._steps[sampler.version] = self._run.step
            yield sampler
            with self.timed("sync"):
                stack.close()

    def logprobs(self, policy: Policy, episodes: Sequence[Episode]) -> list[list[float]]:
        """Return the policy's log-prob of each episode's sampled tokens, at the sampling temperature."""
        data = [datum for episode in episodes for datum in episode.datums()]
        by_datum = policy.logprobs(data, temperature=self._config.rollout.temperature) if data else []
        values = chain.from_iterable(each.tolist() for each in by_datum)
        return [list(islice(values, episode.length)) for episode in episodes]

    def summarize(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return the metrics of these groups: their mean reward, length, failures and so on."""
        return summarize(self._config.grpo, _episodes(groups))

    def rows(self, groups: Sequence[Group], **columns: Sequence[Any]) -> list[dict[str, Any]]:
        """Return a line of `rollouts/` for each episode. Each of `columns` has a value for every episode, or None."""
        grpo, rows = self._config.grpo, []
        numbered = [(number, group, episode) for number, group in enumerate(groups) for episode in group.episodes]
        for (number, group, episode), *values in zip(numbered, *columns.values(), strict=True):
            version = episode.turns[0].completion.version if episode.turns else None
            added = {name: value for name, value in zip(columns, values, strict=True) if value is not None}
            if self._config.rollout.overlap and group.step is not None:
                added["staleness"] = self._run.step - group.step
            rows.append({"group": number} | as_line(episode, group.prompt, grpo) | added | {"version": version})
        return rows

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the block's seconds to the metric `PHASE_s`."""
        start = time.perf_counter()
        yield
        self._seconds[f"{phase}_s"] = self._seconds.get(f"{phase}_s", 0.0) + time.perf_counter() - start

    def take_times(self) -> dict[str, float]:
        """Return the seconds of each phase since the last call, as metrics."""
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def take_metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return `take_times`, the age of the step's groups, and how long each side has idled since the last call."""
        step, times, now = self._run.step, self.take_times(), time.perf_counter()
        metrics = {"staleness": max((step - each.step for each in groups if each.step is not None), default=0)}
        checked, self._checked = self._checked, {}
        if not (self._sampler and self._counted_from):
            return times | metrics
        seconds, busy = now - self._counted_from, self._sampler.busy_seconds
        waited = times["sample_s"] + times.get("reward_s", 0.0)
        worked = busy - self._counted_busy
        shares = {"trainer_idle_fraction": waited / seconds, "sampler_idle_fraction": 1 - worked / seconds}
        self._counted_from, self._counted_busy = now, busy
        return times | metrics | checked | {name: min(max(share, 0.0), 1.0) for name, share in shares.items()}

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        with closing(self._rewards), closing(self._runner), closing(self._check):
            if not error[0]:
                self._pause()  # so that the block does not wait for the groups that are under way
            self._block.__exit__(*error)

    def _serve(self) -> Sampler:
        """Give the sampler the adapter as it is now, unless it has that."""
        if self._sampler and self._served_step == self._run.step:
            return self._sampler
        with self.timed("sync"):
            self._require_finite(self._run.adapter)
            if self._sampler:
                self._sampler.update()
            else:
                self._sampler = self._block.enter_context(self._run.adapter.serving())
        self._steps[self._sampler.version] = self._served_step = self._run.step
        return self._sampler

    def _pause(self) -> None:
        if self._sampler and self._served_step is not None:
            self._served_step = None
            self._sampler.pause()

    @contextmanager
    def _evaluating(self, policy: Policy) -> Iterator[None]:
        """The held-out prompts have the sampler to themselves, and their time is in no idle share."""
        start = time.perf_counter()
        self._pause()
        self._require_finite(policy)
        yield
        if self._counted_from:
            self._counted_from += time.perf_counter() - start

    def _require_finite(self, policy: Policy) -> None:
        """Keep a diverged policy from a shared vLLM, which would go on giving NaN to a sweep's next point."""
        if self._run.shares_engine and not policy.logprobs([self._probe])[0].isfinite().all():
            raise RunError(DIVERGED)

    def _start_ahead(self, free: int) -> list[Play]:
        """Start groups until there are enough for this rollout's `free` places and the next `rollout.overlap` steps."""
        run, sampler, size = self._run, self._serve(), self._config.train.batch_size
        count = max(free + (self._deadline() - run.step) * size - len(self._under_way), 0)
        repeated, self._to_repeat = self._to_repeat[:count], self._to_repeat[count:]
        positions = [*repeated, *range(run.position, run.position + count - len(repeated))]
        prompts = [run.rows[run.order.indices(position, 1)[0]] for position in repeated]
        prompts += run.take_rows(count - len(repeated))
        return self._start(sampler, prompts, positions, TRAINING) if count else []

    def _deadline(self) -> int:
        """That of a group that starts now. The run's last step takes all that are left."""
        run = self._run
        return run.step + min(int(self._config.rollout.overlap), max(run.steps - 1 - run.step, 0))

    def _start(self, sampler: Sampler, prompts: Sequence[Prompt], positions: Sequence[int], stream: int) -> list[Play]:
        prompts = list(prompts)
        if not prompts or not all(isinstance(prompt, Prompt) for prompt in prompts):
            raise InputError("prompts: give at least one row of a grpo or distill run, as run.take_rows() returns them")
        seeds = [derived_seed(self._config.train.seed, stream, position) for position in positions]
        groups = self._runner.start(sampler, prompts, seeds, self._config.grpo.group_size if stream == TRAINING else 1)
        return [
            Play(position, prompt.text, self._deadline(), played, self._rewards.score_when_ended(played))
            for position, prompt, played in zip(positions, prompts, groups, strict=True)
        ]

    def _wait(self, futures: list[Future[list[Episode]]], plays: Sequence[Play]) -> None:
        """Wait for any of the futures. The time counts for the rewards once none of these groups is being sampled."""
        is_sampling = not (self._config.grpo.has_rewards and all(play.played.done() for play in plays))
        with self.timed("sample" if is_sampling else "reward"):
            wait(futures, return_when=FIRST_COMPLETED)

    def _known(self, play: Play) -> Group | None:
        """A group's rewards are known before its round's end, unless they depend on the others'."""
        config = self._config
        # The transformers sampler repeats single replies bit for bit, but only in batches that do not depend on timing.
        must_repeat = self._run.engine.plan.sampler == "transformers" and not config.grpo.is_interactive
        waits_for_round = self._rewards.takes_batches or (must_repeat and not config.rollout.overlap)
        is_known = play.is_settled or (play.scored.done() and not (waits_for_round or any(play.failures)))
        return play.group if is_known else None

    def _settle(self, plays: Sequence[Play], kind: str, earlier: Sequence[Group] = ()) -> None:
        """Give a round its final rewards. `kind` is the word for its episodes in a message."""
        whole = _episodes([*earlier, *(play.group for play in plays)])
        episodes = _episodes([play.group for play in plays if not play.is_settled])
        with self.timed("reward") if self._config.grpo.has_rewards and not kind else nullcontext():
            self._rewards.score_round(episodes, TrainerState(self._run.step, self._run.steps), whole, kind)
        for play in plays:
            play.is_settled = True
        if all(episode.failure for episode in whole):
            raise self._rewards.all_failed([episode.failure for episode in whole], kind)

    def _dated(self, group: Group) -> Group:
        versions = (episode.turns[0].completion.version for episode in group.episodes if episode.turns)
        group.step = min((self._steps[each] for each in versions if each in self._steps), default=None)
        return group


def _unfinished(plays: Sequence[Play]) -> list[Future[list[Episode]]]:
    """Return what these groups still wait for. If any has raised an error, so does this."""
    futures = [future for play in plays for future in (play.played, play.scored)]
    unfinished = [future for future in futures if not future.done()]
    for future in filter(Future.done, futures):
        future.result()
    return unfinished


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]
