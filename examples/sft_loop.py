"""Supervised fine-tuning, step by step: `python examples/sft_loop.py [MODEL] [OUTPUT]`.

The model learns to write a sum's result and nothing else.
"""

import random
import sys

import lorafit

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = sys.argv[2] if len(sys.argv) > 2 else "runs/sft-loop"
STEPS, BATCH_SIZE = 20, 8


def make_batch(tokenizer, pairs):
    """Only replies are targets. Each has the same weight, so the loss is their mean."""
    sequences = []
    for a, b in pairs:
        question = [{"role": "user", "content": f"{a}+{b}"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(str(a + b), add_special_tokens=False), tokenizer.eos_token_id]
        sequences.append((prompt, reply))
    weight = 1 / sum(len(reply) for _, reply in sequences)
    return [lorafit.Datum(prompt + reply, [0] * len(prompt) + [weight] * len(reply)) for prompt, reply in sequences]


def mean_loss(policy, batch):
    logprobs = policy.logprobs(batch)
    return -sum(each.sum().item() for each in logprobs) / sum(map(len, logprobs))


pairs = [(a, b) for a in range(20) for b in range(20)]
random.Random(0).shuffle(pairs)

with lorafit.Engine(MODEL, max_length=128, max_rank=8) as engine:
    adapter = engine.adapter(rank=8)
    for step in range(STEPS):
        batch = make_batch(engine.tokenizer, pairs[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])
        adapter.forward_backward(batch, "cross_entropy")
        result = adapter.step(lr=1e-3)
        print(f"step {step + 1}: loss {result.loss:.3f}, gradient norm {result.grad_norm:.3f}")

    held_out = make_batch(engine.tokenizer, pairs[-32:])
    print(f"held-out loss: {mean_loss(engine.base, held_out):.3f} before, {mean_loss(adapter, held_out):.3f} after")
    print("The adapter is in", adapter.export(OUTPUT))
