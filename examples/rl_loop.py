"""Reinforcement learning with a loss of your own: `python examples/rl_loop.py [MODEL] [OUTPUT]`.

The model learns to write in capitals, by REINFORCE with each group's mean reward as the baseline.
"""

import sys
from statistics import fmean

import lorafit

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = sys.argv[2] if len(sys.argv) > 2 else "runs/rl-loop"
QUESTIONS = ["Name a fruit.", "Name a city.", "Name a colour."]
STEPS, GROUP_SIZE = 15, 8


def reward(text):
    return sum(map(str.isupper, text)) / max(len(text), 1)


with lorafit.Engine(MODEL, max_length=128, max_rank=8, rollout={"engine": "transformers"}) as engine:
    adapter, tokenizer = engine.adapter(rank=8), engine.tokenizer
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    for step in range(STEPS):
        data, advantages, rewards = [], [], []
        for prompt, group in zip(prompts, adapter.sample(prompts, n=GROUP_SIZE, max_tokens=6), strict=True):
            scores = [reward(tokenizer.decode(each.tokens, skip_special_tokens=True)) for each in group]
            data += [lorafit.Datum(prompt + each.tokens, [0] * len(prompt) + [1] * len(each.tokens)) for each in group]
            advantages += [score - fmean(scores) for score in scores]
            rewards += scores

        def reinforce(logprobs, advantages=advantages):
            return -sum(a * each.mean() for a, each in zip(advantages, logprobs, strict=True)) / len(logprobs)

        adapter.forward_backward(data, reinforce)
        adapter.step(lr=2e-3)
        print(f"step {step + 1}: reward {fmean(rewards):.3f}")

    print("The adapter is in", adapter.export(OUTPUT))
