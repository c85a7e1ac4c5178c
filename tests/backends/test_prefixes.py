"""Sharing prefixes changes the work and not the result."""

from functools import cache

import pytest
import torch

from tests.reference import make_trainer, random_adapter
from tests.trees import distinct_tokens, random_forest

FULL = {"granularity": "full", "method": "uniform", "num_layers": 1}


def outcome(trainer, batch):
    """Of a loss that weighs each target differently, so that examples disagree about the tokens they share."""

    def loss(targets):
        weights = (targets.index.float().sin() + 0.1 * targets.sequence) / targets.batch_tokens
        return (weights * targets.logprobs).sum(), {"entropy": (weights * targets.entropy).sum()}

    trainer.forward_backward(batch, loss, temperature=0.8, entropy=True)
    gradient = trainer.adapter.flat.gradients.clone()
    return gradient, trainer.logprobs(batch), trainer.step(lr=0.0)


@pytest.fixture(scope="module")
def trainer(world, tiny):
    @cache
    def build(backend, family, share, budget):
        train = {"share_prefixes": share, "micro_batch_tokens": budget}
        recompute = FULL if budget < 100 else {"granularity": "none"}
        trainer = make_trainer(world, tiny(family), backend=backend, train=train, recompute=recompute)
        trainer.load_adapter(random_adapter(trainer.spec).items())
        return trainer

    return build


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])  # with and without a window; latent attention and experts
@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
@pytest.mark.parametrize("budget", [64, 512])
def test_random_trees_equal_sharing_off(trainer, backend, family, budget):
    for seed in range(budget, budget + 4):
        batch = random_forest(seed)
        gradient, logprobs, result = outcome(trainer(backend, family, True, budget), batch)
        wanted_gradient, wanted_logprobs, wanted = outcome(trainer(backend, family, False, 512), batch)
        assert (gradient - wanted_gradient).norm() <= 1e-5 * wanted_gradient.norm()
        torch.testing.assert_close(logprobs, wanted_logprobs, rtol=0, atol=1e-5)
        assert (result.loss, result.metrics["entropy"]) == pytest.approx(
            (wanted.loss, wanted.metrics["entropy"]), abs=1e-5
        )
        assert distinct_tokens(batch) <= result.computed_tokens < wanted.computed_tokens == sum(map(len, batch))
        assert budget < distinct_tokens(batch) or result.computed_tokens == distinct_tokens(batch)


def test_a_rehearsal_shares_nothing(trainer, monkeypatch):
    shared, sizes = trainer("megatron", "qwen2", True, 512), []
    monkeypatch.setattr(shared.base, "run_packs", lambda packs, *_: sizes.extend(len(pack.tokens) for pack in packs))
    shared.probe_memory(48)
    assert sizes == [512]
