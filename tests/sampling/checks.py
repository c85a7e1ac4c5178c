"""Checks that every sampler must pass, besides those of tests/grpo.py."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorafit.sampling.protocol import Request
from tests.grpo import sample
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
