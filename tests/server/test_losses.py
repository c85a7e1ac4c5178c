"""Each loss through the real SDK, against its published formula on transformers and PEFT."""

import numpy as np
import pytest
import tinker
import torch
from peft import PeftModel

from tests.models import VOCAB
from tests.reference import TOLERANCE, base_model
from tests.server.data import logprobs_of, scores, sft_data, train


def ppo(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def gspo(lp, q, a, sampled, low=0.9997, high=1.0004):
    return ppo((lp - q).detach()[sampled].mean().exp() * (lp - lp.detach()).exp(), a, low, high)


def masked(lp, q, a):
    ratio = (lp - q).exp()
    return -ratio * a * ((ratio >= 0.5) & (ratio <= 5))


WIDE = {"clip_low_threshold": 0.5, "clip_high_threshold": 1.5}
# Each has its loss_fn, its config, and its terms from the trainer's and the sampler's log-probs and the advantages.
POLICY_LOSSES = [
    ("importance_sampling", None, lambda lp, q, a, _: -(lp - q).exp() * a),
    ("ppo", None, lambda lp, q, a, _: ppo((lp - q).exp(), a, 0.8, 1.2)),
    ("ppo", WIDE | {"clip_high_threshold": 1e300}, lambda lp, q, a, _: ppo((lp - q).exp(), a, 0.5, None)),
    ("cispo", None, lambda lp, q, a, _: -(lp - q).exp().clamp(0, 4).detach() * lp * a),
    ("cispo", WIDE, lambda lp, q, a, _: -(lp - q).exp().clamp(0.5, 1.5).detach() * lp * a),
    ("dro", {"beta": 0.1}, lambda lp, q, a, _: -lp * a + 0.5 * 0.1 * (lp - q) ** 2),
    ("gspo", None, gspo),
    ("gspo", WIDE, lambda lp, q, a, sampled: gspo(lp, q, a, sampled, 0.5, 1.5)),
    ("stable_reinforce", None, lambda lp, q, a, sampled: masked(lp, q, a) + 0.01 * (q - lp) * sampled),
    (
        "stable_reinforce",
        {"kl_coeff": 0.3, "kl_estimator": "k3"},
        lambda lp, q, a, sampled: masked(lp, q, a) + 0.3 * ((lp - q).exp() - 1 - (lp - q)) * sampled,
    ),
]


@pytest.fixture(scope="module")
def trained(shared_server):
    """A client whose B is not zero, and the same adapter in PEFT. Steps at a rate of 0 leave it as it is."""
    with shared_server.as_default(), tinker.ServiceClient() as service:
        client = service.create_lora_training_client(shared_server.model, rank=4, seed=0).result()
        train(client)
        folder = shared_server.folder(client.save_weights_for_sampler("start").result().path)
        yield client, lambda: PeftModel.from_pretrained(base_model(shared_server.model), folder, is_trainable=True)


def peft_logprobs(peft, datum):
    targets = datum.loss_fn_inputs["target_tokens"].to_torch()
    logprobs = peft(torch.tensor([datum.model_input.to_ints()])).logits[0].log_softmax(-1)
    return logprobs.gather(1, targets.view(len(targets), -1)).view(targets.shape)


def weighted(peft, data):
    return sum(-(peft_logprobs(peft, each) * each.loss_fn_inputs["weights"].to_torch()).sum() for each in data)


def assert_same_pass(client, peft, data, loss, outputs):
    step = client.optim_step(tinker.AdamParams(learning_rate=0)).result()
    loss.backward()
    norm = torch.stack([each.grad.norm() for each in peft.parameters() if each.requires_grad]).norm()
    assert step.metrics["grad_norm"] == pytest.approx(norm.item(), rel=TOLERANCE)
    for output in outputs:
        assert output.metrics["loss:sum"] == pytest.approx(loss.item(), rel=TOLERANCE)
        expected = [peft_logprobs(peft, datum) for datum in data]
        torch.testing.assert_close(logprobs_of(output), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("name", "config", "terms"), POLICY_LOSSES, ids=[each[0] for each in POLICY_LOSSES])
def test_a_policy_loss_follows_its_formula(trained, server, name, config, terms):
    client, peft, random, data, loss = trained[0], trained[1](), torch.Generator().manual_seed(0), [], 0
    for each in sft_data(3):
        logprobs, start = peft_logprobs(peft, each), each.model_input.length // 3
        sampled = torch.arange(len(logprobs)) >= start
        # The sampler was far off, so that each clip and mask has tokens on both of its sides.
        q = (logprobs.detach() + torch.randn(len(logprobs), generator=random)) * sampled
        advantages = torch.randn(len(logprobs), generator=random) * sampled
        inputs = {"target_tokens": each.loss_fn_inputs["target_tokens"], "logprobs": q, "advantages": advantages}
        if name == "gspo" and config:  # without a mask, the tokens that have an advantage count
            inputs["sequence_ratio_mask"] = (sampled := torch.arange(len(logprobs)) > start).float()
        spans = [
            tinker.PromptProvenanceSpan(sequence_id="s", length=start),
            tinker.SampledProvenanceSpan(sequence_id="s", length=len(logprobs) - start),
        ]
        data.append(tinker.Datum(each.model_input, inputs).with_provenance(spans, spans))
        loss = loss + terms(logprobs, q, advantages, sampled).sum()
    outputs = [verb(data, name, config).result() for verb in (client.forward, client.forward_backward)]
    assert_same_pass(client, peft, data, loss, outputs)
    if name == "stable_reinforce":
        assert server.output.count(f"{client.model_id} uses stable_reinforce") == 1


def test_cross_entropy_takes_one_target_a_position_or_several_dense_or_sparse(trained):
    client, peft, random, data = trained[0], trained[1](), np.random.default_rng(0), sft_data(4)
    for at, k, kept in [(1, 3, 1), (2, 5, 0.1), (3, 5, 1)]:
        shape = (data[at].model_input.length, k)
        weights = torch.tensor(random.random(shape) * (random.random(shape) < kept), dtype=torch.float32)
        inputs = {"target_tokens": torch.tensor(random.integers(VOCAB, size=shape)), "weights": weights}
        data[at] = tinker.Datum(data[at].model_input, inputs)
    assert data[2].loss_fn_inputs["weights"].sparse_crow_indices
    outputs = [verb(data, "cross_entropy").result() for verb in (client.forward, client.forward_backward)]
    assert_same_pass(client, peft, data, weighted(peft, data), outputs)


def test_a_custom_loss_gets_real_logprobs_where_there_are_no_weights(trained):
    def preference(_, logprobs):
        return -torch.stack([each.mean() for each in logprobs]).log_softmax(0)[1], {}

    client, peft = trained[0], trained[1]()
    data = [
        tinker.Datum(each.model_input, {"target_tokens": each.loss_fn_inputs["target_tokens"]}) for each in sft_data(5)
    ]
    output = client.forward_backward_custom(data, preference).result()
    assert_same_pass(client, peft, data, preference(data, [peft_logprobs(peft, each) for each in data])[0], [output])


def test_each_step_takes_its_own_adam_settings_and_a_state_loads_without_its_optimizer(trained, service):
    state, peft = trained[0].save_state("adam").result().path, trained[1]()
    client = service.create_training_client_from_state(state).result()
    adam = torch.optim.AdamW(parameters := [each for each in peft.parameters() if each.requires_grad])
    for seed, (betas, eps, decay, clip) in enumerate([((0.9, 0.95), 1e-5, 0.0, 0.0), ((0.5, 0.7), 1e-3, 0.5, 0.01)]):
        client.forward_backward(sft_data(seed), "cross_entropy")
        settings = {"learning_rate": 3e-3, "eps": eps, "weight_decay": decay, "grad_clip_norm": clip}
        client.optim_step(tinker.AdamParams(beta1=betas[0], beta2=betas[1], **settings))
        adam.zero_grad()
        weighted(peft, sft_data(seed)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, clip or float("inf"))
        adam.param_groups[0].update(lr=3e-3, betas=betas, eps=eps, weight_decay=decay)
        adam.step()
    assert scores(client) == pytest.approx(peft_logprobs(peft, sft_data(9)[0]).tolist(), abs=TOLERANCE)
    assert scores(client) != pytest.approx(scores(trained[0]), abs=100 * TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "modules"),
    [
        ({"train_mlp": False}, {"q_proj", "k_proj", "v_proj", "o_proj", "lm_head"}),
        ({"train_attn": False, "train_unembed": False}, {"gate_proj", "up_proj", "down_proj"}),
        ({"train_attn": False, "train_mlp": False}, {"lm_head"}),
    ],
)
def test_the_three_flags_choose_what_is_adapted(service, server, flags, modules):
    client = service.create_lora_training_client(server.model, rank=2, **flags).result()
    train(client, [0])
    folder = server.folder(client.save_weights_for_sampler("some").result().path)
    peft = PeftModel.from_pretrained(base_model(server.model), folder)
    assert {name.split(".")[-4] for name, each in peft.named_parameters() if "lora_B" in name and each.any()} == modules
    assert peft.peft_config["default"].lora_alpha == 32
    assert scores(client) == pytest.approx(peft_logprobs(peft, sft_data(9)[0]).tolist(), abs=TOLERANCE)
