"""Datums for the tiny models, and a few steps on them."""

import numpy as np
import tinker

from tests.models import VOCAB

# Adam's first steps are all sign, so with a smaller eps rounding noise in a tiny gradient moves a weight by the rate.
ADAM = tinker.AdamParams(learning_rate=1e-2, eps=1e-5)


def sft_data(seed=0, lengths=(37, 5, 21, 12, 30)):
    """The targets are not the shifted inputs, and some weights are 0 or negative."""
    random, data = np.random.default_rng(seed), []
    for length in lengths:
        tokens, targets = random.integers(VOCAB, size=(2, length))
        weights = random.normal(0.02, 0.02, length) * (np.arange(length) >= length // 3)
        inputs = {"target_tokens": targets, "weights": weights.astype(np.float32)}
        data.append(tinker.Datum(tinker.ModelInput.from_ints(tokens.tolist()), inputs))
    return data


def train(client, seeds=(0, 1)):
    """Sends all its steps at once, each of two calls. Returns every loss and gradient norm."""
    futures = []
    for seed in seeds:
        data = sft_data(seed)
        futures += [client.forward_backward(half, "cross_entropy") for half in (data[:3], data[3:])]
        futures.append(client.optim_step(ADAM))
    return [value for future in futures for value in future.result().metrics.values()]


def logprobs_of(output):
    return [each["logprobs"].to_torch() for each in output.loss_fn_outputs]


def scores(client):
    """Numbers that tell one adapter from another."""
    return logprobs_of(client.forward(sft_data(9)[:1], "cross_entropy").result())[0].tolist()
