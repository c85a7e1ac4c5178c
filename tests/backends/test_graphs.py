"""CUDA graphs on the emulator: replays give the plain step's gradients, or the run's own check drops them."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from lorafit.backends import graphs
from lorafit.backends.lora import Lora
from lorafit.backends.megatron.trainer import MegatronTrainer
from lorafit.data.datum import Datum
from lorafit.kernels.replay import Recording
from lorafit.plan.search import GraphPlan
from tests.backends.test_adapters import add
from tests.reference import make_trainer, mean_loss, random_adapter, random_batch
from tests.standin.emulator import emulated_graphs

# Packs of 256 and of 512 tokens are replayed. The one of 600 is not.
LENGTHS = [(90, 30), (200,), (300,), (600,), (150, 7, 9), (400, 200, 100)]
BATCHES = [random_batch(seed, lengths) for seed, lengths in enumerate(LENGTHS)]
BATCHES += [[*batch, Datum(np.append(batch[0].tokens[:70], [1, 2]), np.ones(72, bool))] for batch in BATCHES[::4]]
SMALL = [BATCHES[n] for n in (0, 1, 4, 6)]
ADAPTERS = ({"rank": 4}, {"rank": 8, "dora": True}, {"rank": 2, "target_modules": ["down_proj"]})


@pytest.fixture
def emulator(world):
    if world.device.type != "cpu":
        pytest.skip("a GPU has real graphs")
    with emulated_graphs() as emulator:
        yield emulator


@pytest.fixture
def gradients(world, tiny):
    """Each step's, with or without graphs. Adapters take turns, with a reference's pass between two that accumulate."""

    def train(replays, batches=SMALL, family="mistral", loras=ADAPTERS[:1], compile=False):
        sections = {"data": {"max_length": 600}, "train": {"micro_batch_tokens": 512, "compile": compile}}
        single = make_trainer(world, tiny(family), **sections)
        trainer, adapters, found = single.base, [add(single, lora) for lora in loras], []
        trainer.graph_plan = GraphPlan(tokens=512, pool_bytes=2**20) if replays else None
        for number, batch in enumerate(batches):
            for each, adapter in product((batch, batches[number - 1]), adapters):
                trainer.forward_backward(adapter, each, mean_loss)
                trainer.logprobs(None, SMALL[0][1:])
            for adapter in adapters:
                found.append(adapter.flat.gradients.clone())
                trainer.step(adapter, 1e-2, clip=1.0)
                # Other weights, but ones that rounding in this step has no part in.
                trainer.load_adapter(adapter, random_adapter(adapter.spec, seed=number + 1).items())
        return found

    return train


def assert_equal(found, expected):
    assert max((x - y).norm() / y.norm() for x, y in zip(found, expected, strict=True)) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [{"batches": BATCHES, "loras": ADAPTERS}, {"family": "qwen3", "compile": True}],
    ids=["many", "compiled"],
)
def test_replays_give_the_plain_steps_gradients(emulator, gradients, caplog, settings):
    found = gradients(True, **settings)
    assert "CUDA graphs" not in caplog.text
    assert emulator.replays > 50
    assert_equal(found, gradients(False, **(settings | {"compile": False})))


def stale_positions(monkeypatch):
    """The layers read the positions from where they were when recording."""
    hidden, alive = MegatronTrainer._hidden, []

    def from_the_host(self, pack, frozen):
        alive.append(torch.from_numpy(pack.host.positions))
        return hidden(self, replace(pack, positions=alive[-1]), frozen)

    monkeypatch.setattr(MegatronTrainer, "_hidden", from_the_host)


def stale_weights(monkeypatch):
    """A replay reads a copy of the weights that was made before the recording."""
    weight, copies = Lora._weight, {}

    def copied(self, base):
        if Recording.current is None:
            copies.setdefault(self, weight(self, base).clone())
            return weight(self, base)
        return copies[self]

    monkeypatch.setattr(Lora, "_weight", copied)


def stale_gradient(monkeypatch):
    """Backward starts from something else than the gradient that it was given."""
    backward = graphs._Replay.backward
    monkeypatch.setattr(graphs._Replay, "backward", lambda ctx, grad: backward(ctx, grad.roll(1, 0)))


def waits_for_the_device(monkeypatch):
    hidden = MegatronTrainer._hidden
    monkeypatch.setattr(
        MegatronTrainer, "_hidden", lambda self, pack, frozen: hidden(self, pack, frozen) * (pack.tokens[0].item() >= 0)
    )


def fails_within_backward(monkeypatch):
    """When some factors already have a gradient in the pool."""
    leave_out = Recording.leave_out

    def failing(self, function, *args):
        if function.__name__ == "_backward":
            raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")
        leave_out(self, function, *args)

    monkeypatch.setattr(Recording, "leave_out", failing)


@pytest.mark.parametrize(
    ("plant", "said"),
    [
        (stale_positions, "a replay's output differs from the plain pass's"),
        (stale_weights, "a replay's output differs from the plain pass's"),
        (stale_gradient, "a replay's gradient differs from the plain pass's"),
        (waits_for_the_device, "raised RuntimeError: _local_scalar_dense is not permitted"),
        (fails_within_backward, "raised OutOfMemoryError: CUDA out of memory"),
    ],
)
def test_a_wrong_recording_is_dropped_with_a_warning_and_training_is_right(
    emulator, gradients, monkeypatch, caplog, plant, said
):
    expected = gradients(False)
    plant(monkeypatch)
    assert_equal(gradients(True), expected)
    assert caplog.text.count("CUDA graphs are off") == 1 and said in caplog.text


def test_no_accumulate_grad_node_survives_a_pack(emulator, gradients, monkeypatch):
    """One that did would keep the stream that it was made on, and so break a recording, which is on another."""
    hidden, survivors = MegatronTrainer._hidden, []

    def marking(self, pack, frozen):
        if not torch.is_grad_enabled():
            return hidden(self, pack, frozen)
        factors = [factor.working for lora in self.active.loras.values() for factor in lora.factors]
        nodes = [torch.autograd.graph.get_gradient_edge(factor).node for factor in factors]
        survivors.append(sum("seen" in node.metadata for node in nodes))
        for node in nodes:
            node.metadata["seen"] = True
        return hidden(self, pack, frozen)

    monkeypatch.setattr(MegatronTrainer, "_hidden", marking)
    gradients(True, batches=[random_batch(lengths=(500, 480, 450, 100)), SMALL[0]])  # several packs in one call
    assert len(survivors) > 5 and not any(survivors)
