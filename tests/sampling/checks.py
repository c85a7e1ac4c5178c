"""Checks that every sampler must pass, besides those of tests/grpo.py."""

from itertools import groupby

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorafit import Datum
from lorafit.sampling.protocol import Request
from tests.grpo import REQUESTS, Policy, sample
from tests.reference import base_model
from tests.tokenizer import SPECIAL


def check_special_stop_string(policy):
    tag = SPECIAL.index("<turn>")
    [group] = sample(policy, [Request([1, 20, 30], 64, 24, seed=5, temperature=2.0, stop=("<turn>",))])
    tagged = [completion for completion in group if tag in completion.tokens]
    assert tagged
    assert all(each.tokens.index(tag) == len(each.tokens) - 1 and not each.truncated for each in tagged)


def check_greedy(policy, folder, tolerance=1e-4):
    """`policy` is the base in `folder`, whose generation_config.json must have no effect."""
    prompts, model = [[1, 20, 30], [1, *range(40, 60)]], base_model(folder)
    plain = {"do_sample": False, "repetition_penalty": 1.0, "temperature": None, "top_k": None, "top_p": None}
    for prompt, group in zip(
        prompts, policy.sample(prompts, n=2, max_tokens=8, temperature=0, top_k=2, stop=[]), strict=True
    ):
        assert len(group) == 2 and group[0] == group[1]
        length = len(group[0].tokens)
        theirs = model.generate(
            torch.tensor([prompt]), max_new_tokens=length, output_logits=True, return_dict_in_generate=True, **plain
        )
        assert group[0].tokens == theirs.sequences[0, len(prompt) :].tolist()
        likeliest = torch.cat(theirs.logits).log_softmax(-1).max(-1).values
        assert group[0].logprobs == pytest.approx(likeliest.tolist(), abs=tolerance)


def check_top_k_and_top_p(policy, folder, tolerance=1e-4):
    """Requests that share a batch each draw from just the tokens that transformers keeps, with its log-probs."""
    prompt, cases = [1, 20, 30], [(3, 1.0), (0, 0.1), (8, 0.5)]
    requests = [Request(prompt, 96, 2, seed=0, temperature=0.7, top_k=k, top_p=p) for k, p in cases]
    with policy.serving() as sampler:
        groups = sampler.sample(requests)
    model = base_model(folder)
    for (k, p), group in zip(cases, groups, strict=True):
        whole = [each for each in group if len(each.tokens) == 2]
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, each.tokens[0]] for each in whole])).logits[:, -2:].flatten(0, 1)
        for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(k or 10**6), TopPLogitsWarper(p)):
            logits = warper(None, logits)
        tokens = torch.tensor([each.tokens for each in whole]).view(-1, 1)
        expected = logits.log_softmax(-1).gather(1, tokens).flatten().tolist()
        assert [value for each in whole for value in each.logprobs] == pytest.approx(expected, abs=tolerance)
        kept = set(logits[0].isfinite().nonzero().flatten().tolist())
        assert 1 < len(kept) < 9 and {each.tokens[0] for each in group} == kept


def check_top_logprobs(policy, folder, tolerance=1e-4):
    prompt = [1, 20, 30]
    requests = [Request(prompt, 2, 3, 0, 0.7, top_logprobs=count) for count in (5, 0)]
    with policy.serving() as sampler:
        group, plain, [narrow] = sampler.sample([*requests, Request(prompt, 1, 1, 0, top_k=2, top_logprobs=5)])
    assert not plain[0].top_logprobs and len(narrow.top_logprobs[0]) == 2
    for completion in group:
        with torch.no_grad():
            logits = base_model(folder)(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        values, ids = (logits / 0.7).log_softmax(-1).topk(5)
        ours = torch.tensor(completion.top_logprobs)
        assert ours[..., 0].tolist() == ids.tolist()
        torch.testing.assert_close(ours[..., 1], values, rtol=0, atol=tolerance)


def distance(policy, request, completion, version=None):
    """The most by which the trainer's log-probs differ from those of the tokens that this version sampled."""
    own = [version in (None, each) for each in completion.versions]
    datum = Datum(request.tokens + completion.tokens, [False] * len(request.tokens) + own)
    [ours] = policy.logprobs([datum], temperature=request.temperature)
    return (ours - torch.tensor(completion.logprobs)[own]).abs().max().item()


def check_blocks_at_once(policy, tolerance=1e-4):
    """Each block serves its own weights on the same prompts, whatever happens meanwhile to its adapter or to others."""
    engine = policy.engine
    other = Policy(engine, engine.adapter(rank=2, target_modules=["v_proj", "down_proj"]))
    policy.randomize(1)
    other.randomize(2)
    with policy.adapter.copy() as first, other.adapter.copy() as second, policy.adapter.serving() as one:
        policy.randomize(3)
        with other.adapter.serving() as two, engine.base.serving() as three:
            other.adapter.close()
            served = {one: first, two: second, three: engine.base}
            answers = [(each, request, each.submit(request)) for request in REQUESTS for each in served]
        answers += [(one, request, one.submit(request)) for request in REQUESTS]
        results = [(sampler, request, answer.result(60)[0]) for sampler, request, answer in answers]
        one.pause()
        for sampler, request, completion in results:
            assert set(completion.versions) == {sampler.version}
            distances = {each: distance(adapter, request, completion) for each, adapter in served.items()}
            assert distances.pop(sampler) < tolerance < 0.01 < min(distances.values())


def check_updates_in_flight(policy, pauses, tolerance=1e-4):
    """Each token has the log-prob of its own version, though the prompt and earlier tokens were read by others."""
    request, versions = Request(REQUESTS[0].tokens, 2, 70, seed=0, temperature=0.7, stop_ids=[]), {}
    policy.randomize(0)
    with policy.adapter.serving() as sampler:
        answer = sampler.submit(request)
        while not (answer.done() and answer.result()[0].updates):
            answer = sampler.submit(request) if answer.done() else answer  # It ended before the update came.
            versions[sampler.version] = policy.adapter.copy()
            assert len(versions) < 30
            sampler.submit(Request([1, 20], 1, 12, seed=0, stop_ids=[])).result(60)  # so the long one has moved on
            if pauses:
                sampler.pause()
            policy.randomize(len(versions))
            sampler.update()
        versions[sampler.version] = policy.adapter.copy()
    for completion in answer.result():
        own = [version for version, _ in groupby(completion.versions)]
        assert len(completion.tokens) == 70 and completion.truncated and len(own) == len(set(own))
        assert max(distance(versions[version], request, completion, version) for version in own) < tolerance
    assert distance(versions[answer.result()[0].version], request, answer.result()[0]) > 0.01
    for copy in versions.values():
        copy.close()
