"""Train random weights of a real shape with a command's defaults and no network, and check the result.

    python -m scripts.train_random SHAPE [ROWS.jsonl] [KEY=VALUE]... [--task sft|dpo|grpo]

The tokenizer is learnt from the rows, of which the last 16 are held out. SFT fails unless their loss falls by a tenth,
and PEFT, in float32, gives the exported adapter the loss that the run reported. DPO fails unless its loss falls. GRPO
fails unless it makes updates and the sampler's log-probs follow them.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafit.config.load import load_config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.sft import load_sft

DATA = Path(__file__).parent.parent / "recipes/data"
ROWS = {"sft": "quickstart-train.jsonl", "dpo": "pairs-train.jsonl", "grpo": "sums.jsonl"}
KEYS = {
    "dpo": ["train.steps=10", "train.batch_size=8", "optimizer.lr=3e-4"],
    "grpo": ["train.steps=4", "train.batch_size=4", "rollout.max_new_tokens=32", "data.max_length=256"],
}
REWARD = "def length(completion):\n    return len(completion)\n"  # unlike a right answer, it varies for a random model
HELD_OUT, AGREEMENT, HIGHEST_KL = 16, 5e-3, 1e-2
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def main(scratch: Path, task: str, shape: str, words: list[str]) -> bool:
    keys, files = [word for word in words if "=" in word], [word for word in words if "=" not in word]
    lines = Path(files[0] if files else DATA / ROWS[task]).read_text(encoding="utf-8").splitlines(keepends=True)
    if task == "dpo":  # a random model cannot generalise in a few steps, but it can learn one batch by heart
        lines = lines[: 8 + HELD_OUT]
    (scratch / "train.jsonl").write_text("".join(lines[:-HELD_OUT]), encoding="utf-8")
    (scratch / "eval.jsonl").write_text("".join(lines[-HELD_OUT:]), encoding="utf-8")

    config, pieces = AutoConfig.from_pretrained(shape, eos_token_id=1, bos_token_id=None), ByteLevelBPETokenizer()
    pieces.train_from_iterator(lines, 2000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(scratch / "model")
    if task == "grpo":  # or nearly every sampled token would have no text
        config.vocab_size = len(tokenizer)
        (scratch / "reward.py").write_text(REWARD)
        keys = [f"grpo.reward={scratch}/reward.py:length", *keys]
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.save_pretrained(scratch / "model")
    base.cpu()  # the run's plan counts on the whole GPU
    torch.cuda.empty_cache()

    paths = [f"data.train={scratch}/train.jsonl", f"data.eval={scratch}/eval.jsonl", f"model.path={scratch}/model"]
    keys = [*paths, *KEYS.get(task, ()), *keys]
    subprocess.run([sys.executable, "-m", "lorafit", task, "--output", scratch / "run", *keys], check=True)
    lines = (scratch / "run/metrics.jsonl").read_text().splitlines()
    steps = [step for step in map(json.loads, lines) if "loss" in step]
    speed = statistics.median(step["tokens_per_s"] for step in steps)
    print(f"{len(steps)} steps at a median of {speed:,.0f} tokens/s, in {steps[-1]['peak_memory_gib']:.1f} GiB.")
    if task == "dpo":
        print(f"The loss went from {steps[0]['loss']:.4f} to {steps[-1]['loss']:.4f}.")
        return steps[-1]["loss"] < steps[0]["loss"]
    if task == "grpo":
        updates, kl = sum(step["grad_norm"] > 0 for step in steps), max(step["rollout_kl"] for step in steps)
        print(f"{updates} steps had a gradient, and rollout_kl was at most {kl:.1e}.")
        return updates > 0 and kl < HIGHEST_KL
    base.to("cuda" if torch.cuda.is_available() else "cpu")
    return peft_agrees(base, scratch / "run/adapter", keys, reported=json.loads(lines[-1])["eval_loss"])


def peft_agrees(base: torch.nn.Module, adapter: Path, keys: list[str], reported: float) -> bool:
    config = load_config(None, keys)
    rows = load_sft(config, Renderer.new(config)).eval
    assert rows is not None
    model = PeftModel.from_pretrained(base.float(), adapter)

    @torch.no_grad()
    def held_out_loss() -> float:
        losses = []
        for example in (rows[n] for n in range(len(rows))):
            tokens = torch.tensor(example.tokens, device=base.device).long()
            each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
            losses += each.cpu()[example.is_target[1:].tolist()].tolist()
        return statistics.mean(losses)

    after = held_out_loss()
    with model.disable_adapter():
        before = held_out_loss()
    print(f"Held-out loss by PEFT: {before:.4f} before, {after:.4f} after. The run reported {reported:.4f}.")
    return after <= 0.9 * before and abs(reported / after - 1) <= AGREEMENT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", help="a folder with a config.json")
    parser.add_argument("words", nargs="*", help="a file of rows, and recipe keys")
    parser.add_argument("--task", choices=ROWS, default="sft")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Path(folder), arguments.task, arguments.shape, arguments.words))
