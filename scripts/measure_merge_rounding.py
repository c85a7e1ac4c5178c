"""How much of a young adapter's effect survives a merge into bf16, rounded to the nearest and stochastically.

    python scripts/measure_merge_rounding.py GSM8K.jsonl

PEFT trains the adapter on the first rows. The effect is the change in every next-token log-prob of the last rows,
and the share kept is the slope of the merged model's change on the exact one, weighted by the policy's probabilities.
"""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorafit.adapters.merge import merge_block
from lorafit.adapters.spec import Projection, Site

RANK, ALPHA, LEARNING_RATE = 16, 32, 2e-5
STEPS, HELD_OUT, TOKENS = (1, 3, 10), 3, 96
ROUNDINGS = {
    "none": lambda site, weight, a, b: weight,
    "exact": lambda site, weight, a, b: merge_block(site, weight, a, b),
    "nearest": lambda site, weight, a, b: merge_block(site, weight, a, b).bfloat16(),
    "stochastic": lambda site, weight, a, b: merge_block(site, weight.bfloat16(), a, b),
}


def main(data: Path, model: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [json.loads(line) for line in data.read_text().splitlines()[: max(STEPS) + HELD_OUT]]
    texts = [torch.tensor([tokenizer.encode(f"{row['question']}\n{row['answer']}")[:TOKENS]]) for row in rows]
    torch.manual_seed(0)
    base, served = (AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).float() for _ in range(2))
    policy = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], LEARNING_RATE, weight_decay=0)

    @torch.no_grad()
    def logprobs(rounding: str) -> Tensor:
        for name, layer in base.named_modules():
            if hasattr(layer, "lora_A"):
                site = Site(Projection(name, layer.in_features, layer.out_features), RANK, ALPHA / RANK, name)
                factors = layer.lora_A["default"].weight, layer.lora_B["default"].weight
                served.get_submodule(name).weight.copy_(ROUNDINGS[rounding](site, layer.weight, *factors))
        return torch.cat([served(text).logits[0].log_softmax(-1) for text in texts[-HELD_OUT:]])

    before = logprobs("none")
    for step, text in enumerate(texts[:-HELD_OUT], 1):
        policy(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in STEPS:
            exact = logprobs("exact")
            weighted = exact.exp() * (exact - before)
            for rounding in ("nearest", "stochastic"):
                kept = (weighted * (logprobs(rounding) - before)).sum() / (weighted * (exact - before)).sum()
                print(f"After {step} steps, {rounding}: {kept:.1%} of the effect", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(**vars(parser.parse_args()))
