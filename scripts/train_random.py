"""Run `lorafit sft` with its defaults on random weights of a real shape, with no network, and have PEFT check it.

    python -m scripts.train_random SHAPE [ROWS.jsonl] [KEY=VALUE]...

The tokenizer is learnt from the rows, of which the last 16 are held out. It fails unless their loss falls by a tenth,
and PEFT, in float32, gives the exported adapter the loss that the run reported.
"""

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

QUICKSTART_ROWS = Path(__file__).parent.parent / "recipes/data/quickstart-train.jsonl"
HELD_OUT, AGREEMENT = 16, 5e-3
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def main(scratch: Path, shape: str, *words: str) -> None:
    keys, files = [word for word in words if "=" in word], [word for word in words if "=" not in word]
    lines = Path(files[0] if files else QUICKSTART_ROWS).read_text(encoding="utf-8").splitlines(keepends=True)
    (scratch / "train.jsonl").write_text("".join(lines[:-HELD_OUT]), encoding="utf-8")
    (scratch / "eval.jsonl").write_text("".join(lines[-HELD_OUT:]), encoding="utf-8")

    config, pieces = AutoConfig.from_pretrained(shape, eos_token_id=1, bos_token_id=None), ByteLevelBPETokenizer()
    pieces.train_from_iterator(lines, 2000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(scratch / "model")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.save_pretrained(scratch / "model")

    keys = [f"data.{name}={scratch / name}.jsonl" for name in ("train", "eval")] + [
        f"model.path={scratch}/model",
        *keys,
    ]
    subprocess.run([sys.executable, "-m", "lorafit", "sft", "--output", scratch / "run", *keys], check=True)
    steps = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    config = load_config(None, keys)
    rows = load_sft(config, Renderer.new(config)).eval
    assert rows is not None
    model = PeftModel.from_pretrained(base.float(), scratch / "run/adapter")

    @torch.no_grad()
    def held_out_loss() -> float:
        losses = []
        for example in (rows[n] for n in range(len(rows))):
            tokens = torch.tensor(example.tokens, device=base.device).long()
            each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
            losses += each.cpu()[example.is_target[1:].tolist()].tolist()
        return statistics.mean(losses)

    after, reported = held_out_loss(), steps[-1]["eval_loss"]
    with model.disable_adapter():
        before = held_out_loss()
    speed = statistics.median(step["tokens_per_s"] for step in steps)
    print(f"{len(steps)} steps at a median of {speed:,.0f} tokens/s, in {steps[-1]['peak_memory_gib']:.1f} GiB.")
    print(f"Held-out loss by PEFT: {before:.4f} before, {after:.4f} after. The run reported {reported:.4f}.")
    sys.exit(after > 0.9 * before or abs(reported / after - 1) > AGREEMENT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
