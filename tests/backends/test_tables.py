"""The embedding, the LM head and several targets a position, against transformers and PEFT."""

import numpy as np
import pytest
import torch

from lorafit.data.datum import Datum
from lorafit.kernels.logprobs import Scoring
from tests.fsdp2.families import save_family
from tests.models import VOCAB
from tests.reference import TOLERANCE, base_model, check_training, make_trainer, peft_model, random_adapter
from tests.trees import random_forest

TOKENS = [0, 3, 50, 51, VOCAB - 1]  # on either side of where two tensor ranks divide the vocabulary
BOTH = {"lora": {"target_modules": ["all-linear", "lm_head", "embed_tokens"]}}
HEAD_ALONE = {"lora": {"target_modules": ["lm_head"]}}
EMBEDDING_ALONE = {"lora": {"target_modules": ["embed_tokens"]}}
# PEFT decays the rows themselves, where lorafit decays their change.
ROWS = {"lora": {"target_modules": ["layers.2.*"], "train_tokens": TOKENS}, "optimizer": {"weight_decay": 0.0}}
EVERYTHING = {"lora": BOTH["lora"] | {"train_tokens": TOKENS, "rslora": True}}
TILES = {"recompute": {"granularity": "full", "tile_tokens": 16}}
TIED, UNTIED = "qwen3", "llama2"


def check_top_k(world, folder, scratch, k=7, **sections):
    """The likeliest tokens, and the gradient of a loss on K targets a position, are transformers'."""
    trainer = make_trainer(world, folder, **sections)
    start, batch, random = random_adapter(trainer.spec), random_forest(1, rows=6), np.random.default_rng(0)
    trainer.load_adapter(start.items())
    top = trainer.base.scores(trainer.adapter, batch, Scoring(0.8, top=k))
    # So few tokens that a position often has one twice, and examples that share a prefix differ in their targets.
    several = [Datum(d.tokens, d.is_target, targets=random.choice(TOKENS, (len(d), 4))) for d in batch]
    weights = torch.from_numpy(random.normal(size=(sum(d.target_count for d in batch), 4))).float()
    values = trainer.logprobs(several, temperature=0.8)
    trainer.forward_backward(several, lambda t: ((t.logprobs * weights[t.index]).sum(), {}), temperature=0.8)
    result = trainer.step(0.0)
    if world.is_leader:
        model = peft_model(base_model(folder), trainer.spec, start, scratch)
        logits = [model(input_ids=torch.from_numpy(d.tokens)[None]).logits[0, :-1][d.is_target[1:]] for d in batch]
        logprobs = (torch.cat(logits) / 0.8).log_softmax(-1)
        assert torch.equal(top.top_tokens, logprobs.topk(k).indices)
        torch.testing.assert_close(top.logprobs, logprobs.detach().topk(k).values, rtol=0, atol=TOLERANCE)
        expected = logprobs.gather(1, torch.from_numpy(np.concatenate([d.targets[d.is_target] for d in several])))
        torch.testing.assert_close(values, expected.detach(), rtol=0, atol=TOLERANCE)
        (loss := (expected * weights).sum()).backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.requires_grad])
        assert [result.loss, result.grad_norm] == pytest.approx([loss.item(), norm.item()], rel=TOLERANCE)
    return result.loss


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
@pytest.mark.parametrize("family", [TIED, UNTIED])
@pytest.mark.parametrize("sections", [BOTH, HEAD_ALONE, ROWS, EVERYTHING], ids=["both", "head", "rows", "everything"])
def test_the_tables_train_and_export_as_in_peft(world, tiny, tmp_path, sections, family, backend):
    check_training(world, tiny(family), tmp_path, backend=backend, **sections)


@pytest.mark.parametrize("sections", [EMBEDDING_ALONE, EVERYTHING | TILES, HEAD_ALONE | TILES])
def test_backward_reaches_the_embedding_and_goes_through_tiles(world, tiny, tmp_path, sections):
    check_training(world, tiny(TIED), tmp_path, **sections)


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_a_scaled_embedding_capped_logits_and_a_heads_bias_are_kept(world, tmp_path, family):
    folder = save_family(tmp_path / "base", family)
    check_training(world, folder, tmp_path, backend="fsdp2", **BOTH)
    check_top_k(world, folder, tmp_path / "top", backend="fsdp2", **BOTH)


@pytest.mark.parametrize("sections", [{}, BOTH, BOTH | TILES, {"backend": "fsdp2"}])
def test_top_k_values_and_gradients_are_transformers(world, tiny, tmp_path, sections):
    check_top_k(world, tiny(TIED), tmp_path, **sections)


def test_dropout_on_the_head_is_the_same_when_a_tile_is_scored_again(world, tiny):
    """The loss is linear in a small change to B, so its slope must be the gradient."""
    trainer = make_trainer(world, tiny(TIED), lora={"target_modules": ["lm_head"], "dropout": 0.5}, **TILES)
    trainer.load_adapter(random_adapter(trainer.spec).items())
    batch, flat = random_forest(0, rows=7), trainer.adapter.flat

    def loss_and_gradient():
        trainer.forward_backward(batch, lambda targets: (-targets.logprobs.sum(), {}))
        found = trainer.adapter.sums["loss"].item(), flat.gradients.clone()
        trainer.adapter.discard_gradient()
        return found

    (before, gradient), size = loss_and_gradient(), 1e-4
    trainer.restore(trainer.snapshot() + size * gradient.sign())
    assert loss_and_gradient()[0] - before == pytest.approx(size * gradient.abs().sum().item(), rel=0.02)
