"""Which groups a step takes, and how many a rollout needs, on seeded random timings and rewards."""

import math
import random
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from lorafit.config.schema import Config
from lorafit.rl import Episode
from lorafit.rl.lookahead import Play, next_to_take
from lorafit.tasks.grpo import groups_needed


def new_play(position, deadline):
    return Play(position, "", deadline, Future(), Future())


@pytest.mark.parametrize("seed", range(20))
def test_no_group_is_dropped_or_passes_its_deadline_and_no_step_waits_needlessly(seed):
    chance = random.Random(seed)
    size, overlap, steps = chance.randint(1, 4), chance.randint(1, 4), 12
    under_way, trained, started = [], [], 0

    def is_feasible(left, free, step):
        deadlines = sorted(play.deadline for play in left)[free:]
        return all(step + 1 + place // size <= deadline for place, deadline in enumerate(deadlines))

    for step in range(steps):
        taken, deadline = [], min(step + overlap, steps - 1)
        while len(under_way) < size * (1 + deadline - step):
            under_way.append(new_play(started := started + 1, deadline))
        while free := size - len(taken):
            if play := next_to_take(under_way, taken, free, step, size):
                assert play.scored.done() and step <= play.deadline
                taken.append(under_way.pop(under_way.index(play)))
                continue
            for done in (each for each in under_way if each.scored.done()):
                assert not is_feasible([each for each in under_way if each is not done], free - 1, step)
            running = [each for each in under_way if not each.scored.done()]
            chance.choice([running[-1], chance.choice(running)]).scored.set_result([Episode()])
        trained += taken
    assert sorted(play.position for play in trained) == list(range(1, size * steps + 1))


def test_failures_that_end_first_do_not_make_up_a_whole_batch():
    first, second, slow = plays = [new_play(position, deadline=2) for position in range(3)]
    for play in (first, second):
        play.scored.set_result([Episode(failure="crashed")])
    assert next_to_take(plays, [], 2, 0, 2) is first
    assert next_to_take([second, slow], [first], 1, 0, 2) is None
    assert next_to_take([second], [first], 1, 0, 2) is second


@pytest.mark.parametrize("seed", range(50))
def test_early_replacements_take_just_the_prompts_that_whole_rounds_would(seed):
    chance = random.Random(seed)
    wanted, rounds, rate = chance.randint(1, 8), chance.randint(0, 3), chance.random()
    config = Config(task="grpo", model={"path": "a/b"}, data={"train": "c/d"}, grpo={"resample_rounds": rounds})
    signal, expected = [chance.random() < rate for _ in range(4 * wanted)], wanted
    for _ in range(rounds):
        if (found := sum(signal[:expected])) < wanted:
            expected += min(math.ceil((wanted - found) * expected / found) if found else wanted, wanted)

    groups = []
    while True:
        count = groups_needed(groups, wanted, config)
        assert count >= len(groups)
        groups += [None] * (count - len(groups))
        if rounds:  # Each of the first round's groups is replaced as soon as it is known to have no signal.
            assert count >= wanted + sum(group is not None and not group.has_signal for group in groups[:wanted])
        if not (unknown := [place for place, group in enumerate(groups) if group is None]):
            break
        place = chance.choice(unknown)
        groups[place] = Mock(has_signal=signal[place])
    assert len(groups) == expected
