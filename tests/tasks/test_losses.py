"""Each loss against its formula, written a sequence at a time; and the same on every layout."""

import math
import statistics
from unittest import mock

import pytest
import torch

from lorafit import Config
from lorafit.backends.protocol import Targets
from lorafit.engine.arguments import Batch
from lorafit.engine.losses import bind, named_loss
from lorafit.rl import Episode, Group, Turn
from lorafit.sampling.protocol import Completion
from lorafit.tasks import grpo
from tests.models import VOCAB
from tests.ranks import run_on_ranks
from tests.reference import base_model, make_trainer, peft_model, random_adapter, reference_logprobs

LOSSES = ["grpo", "dapo", "dr_grpo", "gspo", "cispo"]
LIMIT, TEMPERATURE = 10, 0.7
# Each sample's length and reward. One reward failed, one group has no signal, and two samples reach the limit.
SAMPLES = [[(3, 1.0), (10, 0.0), (1, 0.5), (9, None)], [(4, 0.1), (2, 0.1), (6, 0.1)], [(10, 2.0), (9, -1.0), (5, 0.0)]]
LENGTHS = [length for group in SAMPLES for length, _ in group]
FULL = {"granularity": "full", "method": "uniform", "num_layers": 1}
LAYOUTS = {"dp": {}, "tp": {"tensor": 2}, "pp": {"pipeline": 2}, "cp": {"context": 2}}


def config_of(loss, **settings):
    return Config(
        model={"path": "unused"},
        data={"train": __file__},
        grpo={"loss": loss, **settings},
        rollout={"max_new_tokens": LIMIT},
    )


def flat(data):
    return Batch.of(data, max_length=48, vocabulary=VOCAB)


def examples_of(groups):
    return [each for episode in grpo.episodes_of(groups) for each in episode.datums()]


def policy_loss(groups, config, old=None, reference=None, device="cpu"):
    """The loss as a rank gets it, with every episode in it. test_grpo.py checks that skipping some changes nothing."""
    if old is not None:
        for episode, values in zip(grpo.episodes_of(groups), old.split(LENGTHS), strict=True):
            episode.old_logprobs = values.tolist()
    with mock.patch.object(grpo, "needs_pass", lambda *_: [True] * len(grpo.episodes_of(groups))):
        data = grpo.make_data(groups, config, None if reference is None else reference.split(LENGTHS))
    return bind(named_loss("policy"), flat(data).inputs, grpo.loss_options(config), torch.device(device))


def make_groups(samples=SAMPLES, sampled=None):
    generator = torch.Generator().manual_seed(0)
    logprobs = iter(sampled.tolist() if sampled is not None else [-1.0] * 1000)

    def tokens(count):
        return torch.randint(VOCAB, (count,), generator=generator).tolist()

    def sample(prompt, length, reward):
        completion = Completion(tokens(length), [next(logprobs) for _ in range(length)], length == LIMIT, "v")
        return Episode(turns=[Turn(prompt, completion)], reward=reward)

    def group(prompt, members):
        return Group("", [sample(prompt, *each) for each in members])

    return [group(tokens(3 + 4 * n), members) for n, members in enumerate(samples)]


def nearby(logprobs):
    """Log-probs of the old policy, the sampler and the reference, far enough off to reach every clip and cap."""
    generator = torch.Generator().manual_seed(1)
    old, sampled, reference = (torch.randn(len(logprobs), generator=generator) for _ in range(3))
    return logprobs.detach() + old, logprobs.detach() + old + 0.7 * sampled, logprobs.detach() + 0.3 * reference


def formula(
    loss,
    logprobs,
    old,
    sampled,
    reference,
    kl_coef=0.0,
    tis_cap=None,
    mask_truncated=False,
    dual_clip=None,
    kl_cap=math.inf,
):
    pieces = iter(zip(*(values.split(LENGTHS) for values in (logprobs, old, sampled, reference)), strict=True))
    terms = []
    for group in SAMPLES:
        # DAPO's penalty runs from 0 at 8 tokens to -1 at 10.
        rewards = [None if r is None else r - (max(n - 8, 0) / 2 if loss == "dapo" else 0) for n, r in group]
        known = [reward for reward in rewards if reward is not None]
        for (length, _), reward in zip(group, rewards, strict=True):
            new, before, sampler, anchor = next(pieces)
            if reward is None or (mask_truncated and length == LIMIT):
                continue
            advantage = reward - statistics.mean(known)
            if loss != "dr_grpo":
                advantage /= statistics.stdev(known) + 1e-6
            ratio = (new - before).exp()
            if loss == "cispo":
                gain = ratio.clamp(max=dual_clip if dual_clip and advantage < 0 else 5).detach() * advantage * new
            elif loss == "gspo":
                whole = (new - before).mean().exp()
                whole = whole.detach() * (new - new.detach()).exp() if tis_cap else whole.expand(length)
                gain = torch.min(whole * advantage, whole.clamp(1 - 3e-4, 1 + 4e-4) * advantage)
            else:
                gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.28 if loss == "dapo" else 1.2) * advantage)
            if dual_clip and advantage < 0 and loss != "cispo":
                gain = gain.clamp(min=dual_clip * advantage)
            if tis_cap:
                gain = gain * (before - sampler).exp().clamp(max=tis_cap)
            terms.append(-gain + kl_coef * ((anchor - new).exp() - (anchor - new) - 1).clamp(max=kl_cap))
    if loss in ("grpo", "gspo"):
        return torch.stack([term.mean() for term in terms]).mean()
    return torch.cat(terms).sum() / (len(terms) * LIMIT if loss == "dr_grpo" else sum(map(len, terms)))


def in_micro_batches(loss_fn, logprobs, parts=((7, 0, 3), (), (1, 2, 9, 8), (4, 5, 6))):
    sequence = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    total, metrics = 0, {}
    for part in parts:
        index = torch.cat([torch.zeros(0, dtype=torch.long), *(torch.where(sequence == n)[0] for n in part)])
        mine = logprobs[index]
        share, shares = loss_fn(Targets(mine, -mine.detach(), sequence[index], index, len(logprobs), len(LENGTHS)))
        total += share
        metrics = {name: metrics.get(name, 0) + value.item() for name, value in shares.items()}
    return total, metrics


@pytest.fixture
def logprobs():
    return (-3 * torch.rand(sum(LENGTHS), generator=torch.Generator().manual_seed(2))).requires_grad_()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("first_step", [True, False])
@pytest.mark.parametrize("settings", [{"tis_cap": None}, {"tis_cap": 2.0, "kl_coef": 0.3, "mask_truncated": True}])
def test_value_and_gradient_equal_the_formula(loss, first_step, settings, logprobs):
    old, sampled, reference = nearby(logprobs)
    expected = formula(loss, logprobs, logprobs.detach() if first_step else old, sampled, reference, **settings)
    config = config_of(loss, **settings)
    ours = policy_loss(make_groups(sampled=sampled), config, None if first_step else old, reference)
    value, _ = in_micro_batches(ours, logprobs)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logprobs)[0] for each in (value, expected)))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("bound", [{"dual_clip": 1.1}, {"dual_clip": 3.0}, {"kl_cap": 0.05}])
def test_the_dual_clip_and_the_kl_cap(loss, bound, logprobs):
    old, sampled, reference = nearby(logprobs)
    old, settings = old - 1.5, {"tis_cap": 2.0, "kl_coef": 0.3}  # whole sequences have become more likely
    expected = formula(loss, logprobs, old, sampled, reference, **settings, **bound)
    assert abs(expected - formula(loss, logprobs, old, sampled, reference, **settings)) > 1e-3
    ours = policy_loss(make_groups(sampled=sampled), config_of(loss, **settings, **bound), old, reference)
    value, _ = in_micro_batches(ours, logprobs)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logprobs)[0] for each in (value, expected)))


def test_metrics_are_means_over_the_sampled_tokens(logprobs):
    old, sampled, _ = nearby(logprobs)
    groups, config = make_groups(sampled=sampled), config_of("grpo")
    _, metrics = in_micro_batches(policy_loss(groups, config, old), logprobs)
    r, ratio = (old - sampled).exp(), (logprobs - old).exp()
    sign = torch.tensor(grpo.advantages_of(groups, config)).repeat_interleave(torch.tensor(LENGTHS))
    clipped = ((sign > 0) & (ratio > 1.2)) | ((sign < 0) & (ratio < 0.8))
    expected = {"rollout_kl": r - 1 - r.log(), "clip_fraction": clipped.float(), "entropy": -logprobs}
    assert metrics == pytest.approx({name: values.mean().item() for name, values in expected.items()}, rel=1e-5)
    assert 0 < metrics["clip_fraction"] < 1


@pytest.mark.parametrize("rewards", [[0.1] * 3, [1e9 + 0.1] * 7, [None, 0.7, None], [None, None]])
def test_a_group_without_signal_has_no_advantage(rewards):
    [group] = make_groups([[(2, reward) for reward in rewards]])
    assert grpo.advantages_of([group], config_of("grpo")) == [0.0] * len(rewards)
    assert not group.has_signal


@pytest.mark.parametrize("loss", LOSSES)
def test_wild_ratios_stay_finite(loss, logprobs):
    ours = policy_loss(
        make_groups(sampled=logprobs.detach() - 9999), config_of(loss, kl_coef=1.0), *[logprobs.detach() - 200] * 2
    )
    value, metrics = in_micro_batches(ours, logprobs)
    assert all(map(math.isfinite, [value.item(), *metrics.values(), *torch.autograd.grad(value, logprobs)[0].tolist()]))


def steps_on(world, folder, parallel, recompute):
    """Each loss and its gradient norm; then those of a batch that is masked whole, with fewer samples than ranks."""
    trainer = make_trainer(world, folder, parallel=parallel, recompute=recompute, train={"micro_batch_tokens": 48})
    examples, figures = examples_of(make_groups()), {}

    def step(examples, loss_fn):
        trainer.forward_backward(examples, loss_fn, temperature=TEMPERATURE, entropy=True)
        result = trainer.step(0.0)
        return [result.loss, result.grad_norm]

    trainer.load_adapter(random_adapter(trainer.spec).items())
    old, sampled, reference = nearby(trainer.logprobs(examples, temperature=TEMPERATURE))
    for loss in LOSSES:
        figures[loss] = step(
            examples,
            policy_loss(make_groups(sampled=sampled), config_of(loss, kl_coef=0.3), old, reference, world.device),
        )
    lone = make_groups([[(LIMIT, 1.0)]])
    return figures | {
        "lone": step(examples_of(lone), policy_loss(lone, config_of("gspo", mask_truncated=True), device=world.device))
    }


@pytest.fixture(scope="module")
def expected(world, tiny, tmp_path_factory):
    """The formulas on transformers and PEFT."""
    spec = make_trainer(world, tiny("qwen3")).spec
    model = peft_model(base_model(tiny("qwen3")), spec, random_adapter(spec), tmp_path_factory.mktemp("adapter"))
    logprobs = reference_logprobs(model, examples_of(make_groups()), TEMPERATURE)
    parameters, figures = [parameter for parameter in model.parameters() if parameter.requires_grad], {}
    for loss in LOSSES:
        value = formula(loss, logprobs, *nearby(logprobs), kl_coef=0.3, tis_cap=2.0)
        norm = torch.nn.utils.get_total_norm(torch.autograd.grad(value, parameters, retain_graph=True))
        figures[loss] = pytest.approx([value.item(), norm.item()], rel=1e-4)
    return figures | {"lone": [0.0, 0.0]}


@pytest.fixture(scope="module")
def on_two_ranks(tiny, tmp_path_factory):
    checks = {
        name: (steps_on, {"folder": tiny("qwen3"), "parallel": parallel, "recompute": FULL})
        for name, parallel in LAYOUTS.items()
    }
    return run_on_ranks(2, tmp_path_factory.mktemp("ranks"), checks)


@pytest.mark.parametrize("recompute", [{"granularity": "none"}, FULL], ids=["plain", "recomputed"])
def test_one_rank_gives_the_formulas(world, tiny, expected, recompute):
    assert steps_on(world, tiny("qwen3"), {}, recompute) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_formulas_under_full_recompute(on_two_ranks, expected, layout):
    assert on_two_ranks[layout] == [expected, expected]
