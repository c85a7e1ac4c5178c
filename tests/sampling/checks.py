"""Checks that every sampler must pass, besides those of tests/grpo.py."""

from lorafit.sampling.protocol import Request
from tests.grpo import sample
from tests.tokenizer import SPECIAL


def check_special_stop_string(policy):
    tag = SPECIAL.index("<turn>")
    [group] = sample(policy, [Request([1, 20, 30], 64, 24, seed=5, temperature=2.0, stop=("<turn>",))])
    tagged = [completion for completion in group if tag in completion.tokens]
    assert tagged
    assert all(each.tokens.index(tag) == len(each.tokens) - 1 and not each.truncated for each in tagged)
