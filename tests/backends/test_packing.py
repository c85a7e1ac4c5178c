import numpy as np
import pytest

from lorafit.data.datum import Datum
from lorafit.data.packing import computed_tokens, make_pack, plan_packs, share_out, target_offsets
from lorafit.errors import InputError
from tests.trees import distinct_tokens, random_forest


def example(*parts, group=None):
    tokens = np.concatenate(parts)
    return Datum(tokens, np.ones(len(tokens), bool), group=group)


def groups(count, prompt, answers, answer, system=0):
    """Prompts, each with several answers, which have nothing in common but a system prompt."""
    return [
        example(np.full(system, 0), np.full(prompt, 1 + n), np.full(answer, 1000 + m))
        for m in range(answers)
        for n in range(count)
    ]


def loads(shares):
    return [sum(tree.size for tree in share) for share in shares]


@pytest.mark.parametrize("seed", range(30))
def test_every_example_is_packed_once_within_the_budget(seed):
    random = np.random.default_rng(seed)
    lengths, ranks = random.integers(2, 130, size=random.integers(1, 60)).tolist(), int(random.integers(1, 5))
    shares = share_out(lengths, 100, ranks, packing=seed % 3 > 0)
    packs = [pack for share in shares for pack in share]
    assert sorted(example for pack in packs for example in pack) == list(range(len(lengths)))
    assert all(len(pack) == 1 or sum(lengths[n] for n in pack) <= 100 for pack in packs)
    assert len({len(share) for share in shares}) == 1
    loads = [sum(lengths[n] for pack in share for n in pack) for share in shares]
    assert max(loads) - min(loads) <= max(100, *lengths)


@pytest.mark.parametrize("system", [0, 30, 700])
def test_ranks_get_about_equal_tokens(system):
    lengths = np.random.default_rng(0).integers(50, 400, size=128)
    batch = [example(np.full(system, 0), np.full(length, 1 + n)) for n, length in enumerate(lengths)]
    found = loads(plan_packs(batch, 2048, 4))
    assert max(found) < 1.02 * min(found)


def test_no_target_is_predicted_from_another_example_or_from_padding():
    batch = [Datum(np.array([5, 6, 7]), np.array([True, False, True])), Datum(np.array([8, 9]), np.ones(2, bool))]
    pack = make_pack(batch, plan_packs(batch, 8)[0][0], target_offsets(batch), size=8)
    assert pack.tokens[:5].tolist() == [5, 6, 7, 8, 9]
    assert pack.positions[:5].tolist() == [0, 1, 2, 0, 1]
    assert pack.runs.tolist() == [3, -1, 5, -1]
    assert (pack.predictors[pack.sources].tolist(), pack.labels[pack.sources].tolist()) == ([3, 1], [9, 7])
    assert (pack.sequence.tolist(), pack.index.tolist()) == ([1, 0], [1, 0])


def history(pack, row):
    """The tokens up to this row, as attention sees them."""
    starts = np.cumsum([0, *pack.runs[:-2:2]])
    parents, rows = dict(zip(starts, pack.runs[1::2], strict=True)), []
    while row >= 0:
        rows.append(row)
        row = parents.get(row, row - 1)
    assert pack.positions[rows[::-1]].tolist() == list(range(len(rows)))
    return pack.tokens[rows[::-1]].tolist()


@pytest.mark.parametrize("seed", range(60))
def test_packs_of_random_trees_give_each_target_its_own_history(seed):
    batch, budget, ranks = random_forest(seed, rows=1 + seed % 20), (30, 100, 250)[seed % 3], 1 + seed % 4
    shares, offsets, found = plan_packs(batch, budget, ranks), target_offsets(batch), {}
    assert len({len(share) for share in shares}) == 1
    assert sorted(member for share in shares for tree in share for member in tree.members) == list(range(len(batch)))
    for tree in (tree for share in shares for tree in share):
        assert tree.size <= max([budget, *(len(batch[member]) for member in tree.members)])
        pack = make_pack(batch, tree, offsets, tree.size + 2)
        assert len(pack.labels) <= tree.size and (np.diff(pack.predictors) >= 0).all()
        for source, member, index in zip(pack.sources, pack.sequence, pack.index, strict=True):
            found[index] = member, [*history(pack, pack.predictors[source]), pack.labels[source]]
    wanted = [(n, e.tokens[: at + 1].tolist()) for n, e in enumerate(batch) for at in np.flatnonzero(e.is_target) if at]
    assert [found[index] for index in range(offsets[-1])] == wanted


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_that_fits_one_pack_computes_each_distinct_token_once(seed):
    batch = random_forest(seed, rows=12)
    (packs,) = plan_packs(batch, distinct_tokens(batch))
    assert [tree.size for tree in packs] == [distinct_tokens(batch)]


@pytest.mark.parametrize(("prefix", "rest", "saved"), [(64, 9000, 64), (63, 9000, 0), (20, 100, 20), (1, 100, 0)])
def test_a_long_prefix_is_always_shared_and_a_short_one_where_it_pays(prefix, rest, saved):
    assert computed_tokens(plan_packs(groups(1, prefix, 2, rest), 20_000)) == 2 * (prefix + rest) - saved


@pytest.mark.parametrize("off", ["packing", "share_prefixes"])
def test_sharing_can_be_turned_off(off):
    assert computed_tokens(plan_packs(groups(2, 100, 4, 10), 4096, **{off: False})) == 8 * 110


@pytest.mark.parametrize(("count", "ranks", "budget"), [(5, 1, 1000), (8, 4, 1000), (8, 4, 4096)])
def test_trees_stay_whole_where_budget_and_balance_allow(count, ranks, budget):
    assert computed_tokens(plan_packs(groups(count, 200, 8, 50), budget, ranks)) == count * (200 + 8 * 50)


def test_a_tree_is_split_at_its_first_fork():
    (packs,) = plan_packs(groups(4, 200, 8, 50, system=100), 1300)
    assert [tree.size for tree in packs] == [100 + 2 * (200 + 8 * 50)] * 2


@pytest.mark.parametrize(("count", "ranks", "busiest"), [(1, 4, 300), (2, 8, 300), (3, 2, 1000), (9, 8, 900)])
def test_trees_are_split_to_lighten_the_busiest_rank(count, ranks, busiest):
    assert max(loads(plan_packs(groups(count, 200, 8, 50), 4096, ranks))) <= busiest


@pytest.mark.parametrize("prompt", [0, 80])
def test_a_pair_is_never_split(prompt):
    batch = [example(np.full(prompt, n // 4), np.full(40 + n, 100 + n), group=n // 2) for n in range(14)]
    for budget, ranks in [(60, 1), (200, 3), (4096, 16)]:
        for tree in (tree for share in plan_packs(batch, budget, ranks) for tree in share):
            assert {member ^ 1 for member in tree.members} == set(tree.members)
    with pytest.raises(InputError, match=r"data\.packing"):
        plan_packs(batch, 4096, packing=False)


def test_a_chain_of_any_depth_is_one_run():
    batch = [example(np.arange(length)) for length in range(2, 2002)]
    assert loads(plan_packs(batch, 4096)) == [2001]
