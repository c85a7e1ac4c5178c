"""A tiny GRPO project, and the checks that every sampler must pass."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Regex, normalizers

from lorafit import Adapter, Engine
from lorafit.rl import Episode, Turn
from lorafit.sampling.protocol import Request
from tests.commands import read_metrics, write_sums
from tests.engines import open_engine, planned_adapter
from tests.reference import random_adapter
from tests.tokenizer import tiny_tokenizer

RECIPE = """\
task: grpo
model: {path: model, dtype: float32}
data: {train: train.jsonl, max_length: 96}
lora: {rank: 4, alpha: 8}
optimizer: {lr: 2e-2, eps: 1e-5, schedule: constant, warmup_steps: 0}
train: {steps: 4, batch_size: 3, compile: false}
grpo: {group_size: 4, reward: "reward.py:capitals", reward_workers: 1}
rollout: {engine: transformers, max_new_tokens: 8, temperature: 0.7}
"""
REWARD = """\
def capitals(completion, **_):
    return sum(map(str.isupper, completion)) / 8
"""
GAME = """\
import os

class Digits:
    def step(self, reply):
        return "<b>more</s>", sum(map(str.isdigit, reply)), False

class Fragile(Digits):
    def reset(self, answer):
        assert int(answer) % 3

    def step(self, reply):
        return os._exit(1) if "a" in reply else super().step(reply)

class Broken:
    def step(self, reply):
        return 1 / 0
"""
# Were any of these applied, the sampler's distribution would not be the trainer's.
GENERATION = {"do_sample": True, "temperature": 0.3, "top_p": 0.5, "top_k": 3, "repetition_penalty": 1.8}
# The longer prompt fills two of vLLM's cache blocks on a CPU, so a stale prefix would be reused.
REQUESTS = [
    Request([1, *range(10, 90)] * 4, 3, 8, seed=1, temperature=0.7),
    Request([1, 7, 9], 2, 8, seed=2, temperature=0.7),
    Request([1], 4, 8, seed=3, temperature=0.7),
]
LOSSY = "~`^|@#%&"  # tokens whose text is read back as another token
KL_LIMIT, BF16_KL_LIMIT, FAR = 1e-4, 2e-3, 1e-2
# On a GPU, vLLM's LoRA kernels take only 16-bit types.
VLLM_DTYPE, VLLM_KL_LIMIT = ("bfloat16", BF16_KL_LIMIT) if torch.cuda.is_available() else ("float32", KL_LIMIT)


def make_project(folder, model):
    """A recipe beside its model, data and reward. Returns the recipe."""
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(f"[{LOSSY}]"), "!")
    tokenizer.save_pretrained(shutil.copytree(model, folder / "model"))
    (folder / "model" / "generation_config.json").write_text(json.dumps(GENERATION | {"eos_token_id": 2}))
    write_sums(folder / "train.jsonl", 10, seed=0)
    write_sums(folder / "eval.jsonl", 5, seed=1)
    (folder / "reward.py").write_text(REWARD)
    (folder / "capitals.yaml").write_text(RECIPE)
    return folder / "capitals.yaml"


def multi_turn(folder):
    """Settings for three turns, with a point for each digit."""
    (folder / "game.py").write_text(GAME)
    return [f"grpo.environment={folder}/game.py:Digits", "grpo.max_turns=3", "data.max_length=192"]


def check_multi_turn(run, limit=KL_LIMIT):
    """The trainer scored what was sampled, though earlier replies had tokens that do not survive decoding."""
    lines = read_metrics(run)
    assert all(line["rollout_kl"] < limit and line["turns"] > 2 and line["grad_norm"] > 0 for line in lines)
    earlier = [m["content"] for row in read_rollouts(run) for m in row["messages"][:-1] if m["role"] == "assistant"]
    assert set("".join(earlier)) & set(LOSSY)
    return lines


def read_rollouts(run):
    files = sorted(Path(run, "rollouts").iterdir())
    return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]


@dataclass
class Policy:
    """An adapter on an engine in this process, and the insides of its rank."""

    engine: Engine
    adapter: Adapter

    @property
    def rank(self):
        return self.engine._session.ranks.rank

    @property
    def state(self):
        return self.rank.adapters[self.adapter._handle]

    def randomize(self, seed=0):
        self.rank.trainer.load_adapter(self.state, random_adapter(self.adapter.spec, seed).items())


@contextmanager
def open_policy(world, plan):
    with open_engine(world, plan) as engine:
        yield Policy(engine, planned_adapter(engine))


def sample(policy, requests=REQUESTS):
    with policy.adapter.serving() as sampler:
        return sampler.sample(requests)


def rollout_kl(policy, groups, requests=REQUESTS, temperature=0.7, adapter=None):
    pairs = [(request.tokens, c) for request, group in zip(requests, groups, strict=True) for c in group]
    data = Episode(turns=[Turn(*pair) for pair in pairs]).datums()
    ours = torch.cat((adapter or policy.adapter).logprobs(data, temperature=temperature))
    ratio = (ours - torch.tensor([value for _, completion in pairs for value in completion.logprobs])).double().exp()
    return (ratio - 1 - ratio.log()).mean().item()


def check_follows_updates(policy, limit=KL_LIMIT):
    """The same prompts after each of some updates so large that the weights before would fail by far."""
    found = []
    for seed in range(3):
        before = policy.adapter.copy()
        policy.randomize(seed)
        groups = sample(policy)
        assert [len(group) for group in groups] == [request.count for request in REQUESTS]
        found.append(rollout_kl(policy, groups))
        assert found[-1] < limit
        assert rollout_kl(policy, groups, adapter=before) > FAR
    return max(found)


def check_endings(policy, tokenizer, stop):
    """A completion ends at EOS, at the stop string or at the limit, and keeps the tokens that ended it."""
    [group] = sample(policy, [Request([1, 20, 30], 48, 24, seed=5, temperature=0.7, stop=(stop,))])
    endings = set()
    for completion in group:
        tokens, text = completion.tokens, tokenizer.decode(completion.tokens)
        ending = "eos" if tokens[-1] == 2 else "string" if text.endswith(stop) else "limit"
        assert 2 not in tokens[:-1]
        assert stop not in text[:-1]
        assert completion.truncated == (ending == "limit")
        assert len(tokens) == len(completion.logprobs) <= 24
        assert len(tokens) == 24 or ending != "limit"
        endings.add(ending)
    assert endings == {"eos", "string", "limit"}
