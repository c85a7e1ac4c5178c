"""Test loss by learning rate, for LoRA at three ranks and for full fine-tuning, on SmolLM2-135M and GSM8K.

A small repeat of the central comparison of "LoRA Without Regret": alpha 32, a constant rate, no warmup. LoRA runs on
lorafit's Engine and full fine-tuning on plain transformers, from the same tokens in the same order. Each result is
saved as it comes, and a second call runs only those that are missing.

    python scripts/learning_rate_study.py GSM8K_FOLDER [--arms 1 16 128 full]
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from lorafit import Datum, Engine
from lorafit.config.load import load_config
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.sft import load_sft
from lorafit.world import World

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, BATCH, TEST_ROWS = 8, 4, 16  # sized for two CPU cores
LORA_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
RATES = {"1": LORA_RATES, "16": LORA_RATES, "128": LORA_RATES, "full": (3e-5, 1e-4, 3e-4, 1e-3)}

type Batch = list[Datum]


def recipe(data: Path) -> Config:
    flags = {"model.path": MODEL, "data.train": str(data / "train.jsonl"), "data.eval": str(data / "test.jsonl")}
    return load_config(flags=flags)


def shortest(rows: Sequence[Datum], count: int) -> Batch:
    """In the file's order."""
    chosen = sorted(range(len(rows)), key=lambda row: len(rows[row]))[:count]
    return [rows[row] for row in sorted(chosen)]


def lora_loss(rank: int, batches: list[Batch], test: Batch, rate: float) -> float:
    with Engine({"path": MODEL, "dtype": "bfloat16"}, nproc=1, max_rank=rank, train={"compile": False}) as engine:
        adapter = engine.adapter(rank=rank)
        for batch in batches:
            targets = sum(example.target_count for example in batch)
            adapter.forward_backward([Datum(example.tokens, example.is_target / targets) for example in batch])
            adapter.step(rate)
        return -torch.cat(adapter.logprobs([Datum(each.tokens, each.is_target) for each in test])).mean().item()


def summed_loss(model: PreTrainedModel, example: Datum) -> Tensor:
    tokens, is_target = torch.tensor(example.tokens).long().to(model.device), torch.tensor(example.is_target[1:])
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = model(tokens[None], use_cache=False, logits_to_keep=is_target.nonzero()[:, 0]).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), tokens[1:][is_target], reduction="sum")


def full_loss(world: World, batches: list[Batch], test: Batch, rate: float) -> float:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.0, fused=True)
    for batch in batches:
        for example in batch:
            (summed_loss(model, example) / sum(each.target_count for each in batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return sum(summed_loss(model, example).item() for example in test) / sum(each.target_count for each in test)


def plot(results: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes, base = figure.subplots(), results["base"]["0"]
    for arm, marker in zip(RATES, "o^sD", strict=True):
        points = sorted((float(rate), loss) for rate, loss in results.get(arm, {}).items())
        label = "full fine-tuning" if arm == "full" else f"LoRA, rank {arm}"
        axes.plot([rate for rate, _ in points], [loss for _, loss in points], marker=marker, label=label)
    axes.axhline(base, color="grey", linestyle="--", label="base model")
    axes.set(xscale="log", xlabel="learning rate", ylabel=f"loss on {TEST_ROWS} test rows")
    lowest = min(min(losses.values()) for losses in results.values())
    axes.set(ylim=(lowest - 0.03, base + 0.1), title=f"SmolLM2-135M on GSM8K, {STEPS} steps of {BATCH} rows")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--arms", nargs="*", choices=RATES, default=list(RATES))
    parser.add_argument("--results", type=Path, default=Path("runs/learning_rate.json"), help="the plot goes beside it")
    arguments = parser.parse_args()
    world, config = World.join(), recipe(arguments.data)
    sets = load_sft(config, Renderer.new(config))
    train, test = shortest(sets.train, STEPS * BATCH), shortest(sets.eval, TEST_ROWS)
    batches = [train[start : start + BATCH] for start in range(0, len(train), BATCH)]
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    if "base" not in results:
        results["base"] = {"0": lora_loss(1, [], test, 0)}
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for arm in arguments.arms:
        for rate in (rate for rate in RATES[arm] if f"{rate:g}" not in results.setdefault(arm, {})):
            loss = full_loss(world, batches, test, rate) if arm == "full" else lora_loss(int(arm), batches, test, rate)
            results[arm][f"{rate:g}"] = round(loss, 4)
            arguments.results.write_text(json.dumps(results, indent=2) + "\n")
            print(f"{arm:>4}  rate {rate:g}  test loss {loss:.4f}", flush=True)
    plot(results, arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
