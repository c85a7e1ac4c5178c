"""Sampling through the real SDK and OpenAI's client, against transformers and PEFT."""

import pickle

import openai
import pytest
import tinker
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from lorafit.server.pool import KEPT_SAMPLERS
from tests.reference import TOLERANCE, base_model
from tests.server.data import train

PROMPT = [1, *range(40, 52)]
EOS = 2


def sample(sampler, count=1, options=None, **params):
    params = tinker.SamplingParams(**{"max_tokens": 8, "seed": 0} | params)
    return sampler.sample(tinker.ModelInput.from_ints(PROMPT), count, params, **options or {}).result()


def prompt_logprobs(sampler):
    return sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()


@pytest.fixture(scope="module")
def saved(shared_server):
    """The path of a trained sampler, and the same adapter in PEFT."""
    with shared_server.as_default(), tinker.ServiceClient() as service:
        client = service.create_lora_training_client(shared_server.model, rank=4, seed=1).result()
        train(client)
        path = client.save_weights_for_sampler("trained").result().path
    return path, PeftModel.from_pretrained(base_model(shared_server.model), shared_server.folder(path))


@pytest.mark.parametrize("is_base", [False, True])
def test_all_the_logprobs_of_a_sample_are_the_models(service, server, saved, is_base):
    path, model = (None, base_model(server.model)) if is_base else saved
    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 2}
    sampler = service.create_sampling_client(path, base_model=server.model).result()
    response = sample(sampler, 20, options)
    assert (
        len({tuple(each.tokens) for each in response.sequences})
        == len({each.sequence_id for each in response.sequences})
        == 20
    )
    for each in response.sequences[::6]:
        tokens = torch.tensor(PROMPT + each.tokens)
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).detach()
        assert response.prompt_logprobs[0] is response.topk_prompt_logprobs[0] is None
        expected = logprobs.gather(1, tokens[1:, None])[:, 0].tolist()
        assert response.prompt_logprobs[1:] + each.logprobs == pytest.approx(expected, abs=TOLERANCE)
        for found, row in zip(response.topk_prompt_logprobs[1:] + each.topk_logprobs, logprobs, strict=True):
            best = row.topk(len(found))
            assert dict(found) == pytest.approx(
                dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=TOLERANCE
            )
        assert (len(response.topk_prompt_logprobs[1]), len(each.topk_logprobs[0])) == (3, 2)
    last = sample(sampler, 1, options | {"prompt_logprobs_last_n": 2})
    assert last.prompt_logprobs == [None] * (len(PROMPT) - 2) + [
        pytest.approx(each, abs=TOLERANCE) for each in response.prompt_logprobs[-2:]
    ]
    assert [each is None for each in last.topk_prompt_logprobs] == [each is None for each in last.prompt_logprobs]


def test_a_sequence_ends_with_its_stop_and_a_seed_repeats_it(service, server):
    sampler = service.create_sampling_client(base_model=server.model).result()
    free = sample(sampler, 16, max_tokens=40, stop=[]).sequences
    assert {(len(each.tokens), each.stop_reason) for each in free} == {(40, "length")}
    with_eos = next(at for at, each in enumerate(free) if EOS in each.tokens[:-1])
    ended, tokens = sample(sampler, 16, max_tokens=40).sequences[with_eos], free[with_eos].tokens
    assert (ended.tokens, ended.stop_reason) == (tokens[: tokens.index(EOS) + 1], "stop")
    tokens = next(each.tokens for each in sample(sampler).sequences)
    for stop in ([tokens[2]], sampler.get_tokenizer().decode(tokens[1:3])):
        assert sample(sampler, stop=stop).sequences[0].tokens == tokens[:3]
    copy = pickle.loads(pickle.dumps(sampler))
    assert sample(copy, seed=None).sequences[0].tokens != sample(sampler, seed=None).sequences[0].tokens


def test_a_snapshot_stays_an_inflight_sampler_follows_and_the_oldest_unused_go(service, server):
    client = service.create_lora_training_client(server.model, rank=8, seed=2).result()
    kinds = ("snapshot", "snapshot", "inflight")
    reference, unused, inflight = (client.save_weights_and_get_sampling_client(kind=kind).result() for kind in kinds)
    before = prompt_logprobs(reference)
    train(client)
    assert prompt_logprobs(inflight) == before
    after = prompt_logprobs(client.save_weights_and_get_sampling_client(kind="inflight").result())
    assert prompt_logprobs(inflight) == after != before
    assert prompt_logprobs(reference) == before
    for _ in range(KEPT_SAMPLERS - 1):
        client.save_weights_and_get_sampling_client().result()
    assert prompt_logprobs(reference) == before
    with pytest.raises(tinker.RequestFailedError, match="save_weights_for_sampler"):
        prompt_logprobs(unused)


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired `completions`, and Tinker has not
def test_openais_client_chats_with_a_saved_sampler(server, saved):
    (path, peft), tokenizer = saved, AutoTokenizer.from_pretrained(server.model)
    client = openai.OpenAI(base_url=f"{server.url}/oai/api/v1", api_key=server.key, max_retries=0)
    assert {server.model, path} <= {each.id for each in client.models.list()}
    messages = [{"role": "user", "content": "1+1"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = peft.generate(input_ids=prompt, do_sample=False, max_new_tokens=6)[0, prompt.shape[1] :]
    expected, settings = tokenizer.decode(written), {"model": path, "temperature": 0, "max_tokens": 6}
    answer = client.chat.completions.create(messages=messages, n=2, **settings)
    assert [(each.message.content, each.finish_reason) for each in answer.choices] == [(expected.strip(), "length")] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt.shape[1], 12)
    stream = client.chat.completions.create(messages=messages, stream=True, **settings)
    assert "".join(each.choices[0].delta.content for each in stream) == expected.strip()
    text = client.completions.create(prompt=prompt[0].tolist(), stop=expected[-2:], **settings).choices[0].text
    assert text == expected.partition(expected[-2:])[0]

    local_file = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"{server.model}/a.png"}}]}]
    refused = {
        "Qwen/Qwen3-8B": {"model": "Qwen/Qwen3-8B"},
        "logit_bias": {"logit_bias": {"5": 10}},
        "data: URL": {"messages": local_file},
        "max_length": {"messages": [{"role": "user", "content": "a" * 100_000}]},
    }
    for named, keywords in refused.items():
        with pytest.raises(openai.BadRequestError, match=named):
            client.chat.completions.create(**settings | {"messages": messages} | keywords)
