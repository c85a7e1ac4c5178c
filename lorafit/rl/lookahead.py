"""Which of the groups under way a step may take, so that none grows older than `rollout.overlap` allows.

Groups are taken as they finish. But a group is never dropped for being slow, since that would bias training against
long answers. So each has a deadline, and a step keeps its last places for the groups that later steps could not hold.
"""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate

from lorafit.rl.episode import Episode, Group


@dataclass(eq=False)
class Play:
    """A group, from its start until a rollout has its final rewards."""

    position: int  # of its prompt, in the run's order
    prompt: str
    deadline: int  # It must be in a batch while the run has taken at most this many steps.
    played: Future[list[Episode]]
    scored: Future[list[Episode]]  # by the rewards that take single episodes
    is_settled: bool = False  # by the rewards that take a batch, and with its failures scored as the rollout's worst

    @property
    def group(self) -> Group:
        return Group(self.prompt, self.scored.result())

    @property
    def failures(self) -> list[bool]:
        return [bool(episode.failure) for episode in self.scored.result()]

    @property
    def has_failed(self) -> bool:
        return self.scored.done() and all(self.failures)


def next_to_take(under_way: Sequence[Play], taken: Sequence[Play], free: int, step: int, size: int) -> Play | None:
    """Return the oldest finished group that may have one of the `free` places, or None if the trainer must wait.

    The run has taken `step` steps, and each later one will take at least `size` groups.
    """
    counts = sorted(Counter(play.deadline for play in under_way).items())
    due = zip((deadline for deadline, _ in counts), accumulate(count for _, count in counts), strict=True)
    # The groups up to this deadline need every free place.
    tight = next((deadline for deadline, count in due if count - (deadline - step) * size >= free), None)
    allowed = [play for play in under_way if tight is None or play.deadline <= tight]
    if free == 1 and all(play.has_failed for play in taken):
        # Failures end first, and a batch of nothing else would stop the run.
        allowed = [play for play in allowed if not play.has_failed] or allowed
    return min((play for play in allowed if play.scored.done()), key=lambda play: play.deadline, default=None)
