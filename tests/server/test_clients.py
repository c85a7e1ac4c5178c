"""Many clients at once, the order of requests, and what the server refuses."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tinker
from tinker.proto.request_conv import forward_backward_request_to_proto

from tests.reference import TOLERANCE
from tests.server.data import ADAM, scores, sft_data, train
from tests.server.test_sampling import sample

ADAM_JSON = {"adam_params": ADAM.model_dump()}


class Raw:
    """A client that speaks the protocol itself, so that it can send what the SDK never would."""

    def __init__(self, server, **lora):
        self.http = server.http()
        self.session = self.post("create_session", from_the_future=1)["session_id"]
        lora = {"rank": 2, "seed": 0, "from_the_future": 1} | lora
        made = self.post(
            "create_model", session_id=self.session, model_seq_id=0, base_model=server.model, lora_config=lora
        )
        self.id = self.result(made)["model_id"]

    def post(self, route, **fields):
        return self.http.post(route, json=fields).raise_for_status().json()

    def send(self, route, seq_id, **fields):
        return self.post(route, model_id=self.id, seq_id=seq_id, **fields)

    def message(self, seq_id, data):
        batch = tinker.types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
        return forward_backward_request_to_proto(tinker.types.ForwardBackwardRequest(batch, self.id, seq_id))

    def forward_backward(self, seq_id, data):
        unknown_field = b"\xf8\x07\x01"
        return self.http.post(
            "forward_backward", content=self.message(seq_id, data).SerializeToString() + unknown_field
        )

    def result(self, promise):
        return self.post("retrieve_future", request_id=promise["request_id"])


def test_eight_clients_at_once_each_get_what_they_get_alone(server):
    def work(number):
        with tinker.ServiceClient() as service:
            client = service.create_lora_training_client(server.model, rank=number + 1, seed=number).result()
            figures = train(client, [number, number + 1])
            sequences = sample(client.save_weights_and_get_sampling_client().result(), 3).sequences
            figures += train(client, [number + 2]) + scores(client)
            return (
                figures,
                [each.tokens for each in sequences],
                [value for each in sequences for value in each.logprobs],
            )

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    for number, (figures, tokens, logprobs) in enumerate(together):
        assert work(number) == (figures, tokens, pytest.approx(logprobs, abs=TOLERANCE))


def test_only_as_many_adapters_stay_in_memory_as_the_plan_has_room_for(service, server):
    def on_disk():
        return set(server.store.glob(".offloaded-adapters/*"))

    clients = [service.create_lora_training_client(server.model, rank=8).result() for _ in range(2)]
    before = on_disk()
    clients += [service.create_lora_training_client(server.model, rank=8).result() for _ in range(3)]
    assert len(waiting := on_disk() - before) == 3
    scores(clients[0])
    assert len(on_disk() - before) == 3 and on_disk() - before != waiting


def test_a_huge_batch_and_a_huge_group_let_another_client_pass(service, server):
    large, small = (service.create_lora_training_client(server.model, rank=8).result() for _ in range(2))
    batch = large.forward_backward(sft_data(lengths=[60] * 120), "cross_entropy")
    train(small, [0])
    assert not batch.future().done()
    batch.result()
    with tinker.ServiceClient() as other:
        many, one = (each.create_sampling_client(base_model=server.model).result() for each in (service, other))
        group = many.sample(tinker.ModelInput.from_ints([1]), 1000, tinker.SamplingParams(max_tokens=16, stop=[]))
        for _ in range(2):
            sample(one)
        assert not group.future().done()
    assert len(group.result().sequences) == 1000


def test_requests_run_in_order_and_a_retry_is_not_applied_again(server):
    tidy, untidy = Raw(server), Raw(server)
    for client, order in [(tidy, [1, 2, 3, 4]), (untidy, [4, 2, 2, 1, 1, 2, 3, 3, 4, 1])]:
        promises = {}
        for seq_id in order:
            if seq_id % 2:
                client.forward_backward(seq_id, sft_data(seq_id)).raise_for_status()
            else:
                promises[seq_id] = client.send("optim_step", seq_id, **ADAM_JSON)
        client.norms = [client.result(promises[seq_id])["metrics"]["grad_norm"] for seq_id in (2, 4, 2)]
    assert untidy.norms == tidy.norms


def test_a_full_queue_and_a_large_body_are_refused_at_once_and_harm_nobody(server):
    greedy, other = Raw(server), Raw(server)
    data = sft_data(lengths=[400] * 50)
    held, refused = (greedy.forward_backward(seq_id, data) for seq_id in (2, 3))  # the first waits for seq_id 1
    assert (held.status_code, refused.status_code) == (200, 429)
    assert greedy.http.post("forward_backward", content=bytes(2 << 20)).status_code == 413
    other.forward_backward(1, sft_data()).raise_for_status()
    assert other.result(other.send("optim_step", 2, **ADAM_JSON))["metrics"]["grad_norm"] > 0
    while (answer := greedy.http.post("retrieve_future", json=held.json())).status_code == 408:
        pass
    assert "seq_id 1 never arrived" in answer.json()["error"]
    assert greedy.forward_backward(3, sft_data()).status_code == 200
    assert greedy.result(greedy.send("optim_step", 4, **ADAM_JSON))["metrics"]["grad_norm"] > 0


def test_every_route_needs_the_key(server):
    with httpx.Client(base_url=server.url) as http:
        for headers in ({}, {"X-API-Key": server.key[:-1]}, {"Authorization": "Bearer tml-wrong"}):
            for path in (
                "/api/v1/create_session",
                "/api/v1/forward_backward",
                "/oai/api/v1/completions",
                "/download/a",
            ):
                assert http.post(path, json={}, headers=headers).status_code == 401
        assert http.get("/api/v1/training_runs").status_code == 401
    assert len(server.key) > 40


def datum(tokens=(1, 2, 3), **inputs):
    inputs = {"target_tokens": [2, 3, 4], "weights": [1.0, 1.0, 1.0]} | inputs
    return tinker.Datum(
        tinker.ModelInput.from_ints(list(tokens)), {key: np.array(each) for key, each in inputs.items() if each}
    )


def test_a_refused_request_names_its_fault_and_adds_nothing(service, server):
    client, twin = (service.create_lora_training_client(server.model, rank=2, seed=0).result() for _ in range(2))
    rl = [datum(weights=None, logprobs=[0.0] * 3, advantages=[1.0] * 3)]
    picture = tinker.Datum(
        tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png")]), datum().loss_fn_inputs
    )
    refused = {
        r"data\[5\].model_input: has the token 101": ([*sft_data(), datum([1, 2, 101])], "cross_entropy"),
        "target_tokens: has the token -1": ([datum(target_tokens=[1, -1, 2])], "cross_entropy"),
        "data.max_length, 512": ([datum([1] * 512)], "cross_entropy"),
        r"weights: must be \[3\]": ([datum(weights=[1.0])], "cross_entropy"),
        "weights: give a finite number": ([datum(weights=[1, np.nan, 1])], "cross_entropy"),
        "needs weights": ([datum(weights=None)], "cross_entropy"),
        "and not 'weights'": ([datum()], "ppo"),
        "'custom' is not supported": ([datum()], "custom"),
        "and not 'temperature'": (rl, "ppo", {"temperature": 2.0}),
        "clip_low_threshold: is above": (rl, "ppo", {"clip_high_threshold": 0.2}),
        "kl_estimator": (rl, "dro", {"kl_estimator": "k2"}),
        "needs a span": (rl, "stable_reinforce"),
        "image": ([picture], "cross_entropy"),
    }
    futures = {named: client.forward_backward(*arguments) for named, arguments in refused.items()}
    futures["no gradient yet"] = client.optim_step(ADAM)
    futures["'dimuon' is not supported"] = client.optim_step(tinker.types.DimuonParams(learning_rate=1e-3))
    futures["betas"] = client.optim_step(tinker.AdamParams(beta1=1.5))
    futures |= {f"name '{name}'": client.save_state(name) for name in ("../up", "/tmp/a", "..", "", "a b")}
    futures["age_encryption_recipients"] = client.save_weights_external("a", age_encryption_recipients=["age1no"])
    for named, future in futures.items():
        with pytest.raises(tinker.RequestFailedError, match=named):
            future.result()
    assert train(client) == train(twin)

    twin.forward_backward(sft_data(), "cross_entropy")
    twin.optim_step(tinker.AdamParams(learning_rate=1e300)).result()
    with pytest.raises(tinker.RequestFailedError, match="diverged"):
        twin.save_weights_and_get_sampling_client().result()
    assert all(np.isfinite(train(client)))


def test_what_the_server_lacks_is_refused_by_name(service, server):
    sampler, rest = service.create_sampling_client(base_model=server.model).result(), tinker.RestClient()
    refused = {
        "'Qwen/Qwen3-8B' is not on this server": lambda: service.create_lora_training_client("Qwen/Qwen3-8B").result(),
        "'Qwen/Qwen3-32B' is not": lambda: service.create_sampling_client(base_model="Qwen/Qwen3-32B").result(),
        "server.max_rank": lambda: service.create_lora_training_client(server.model, rank=9).result(),
        "dimuon": lambda: service.create_lora_training_client(
            server.model, 2, optimizer=tinker.types.DimuonOptimizerConfig()
        ).result(),
        "no checkpoint": lambda: service.create_training_client_from_state("tinker://../weights/a").result(),
        "prompt_alt_tokens_k": lambda: sample(sampler, 1, {"prompt_alt_tokens_k": 2}),
        "num_samples": lambda: sample(sampler, 5000),
        "data.max_length": lambda: sample(sampler, max_tokens=500),
        "top_p": lambda: sample(sampler, top_p=0),
        "does not support GET /api/v1/sessions": lambda: rest.list_sessions().result(),
    }
    for named, call in refused.items():
        with pytest.raises(tinker.APIStatusError, match=named):
            call()
    assert sample(sampler).sequences
