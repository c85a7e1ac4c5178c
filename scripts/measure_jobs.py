"""Times whole jobs in lorafit and in TRL, from the command to a saved adapter.

    python -m scripts.measure_jobs GSM8K/train.jsonl [--only sft,dpo,grpo] [--steps N] [--model MODEL]

Both get the same rows in the same order, fp32, rank 16 on every projection and no recompute. Each job is a process of
its own, and the two run one after the other. GRPO's reward differs within every group, so no sample is skipped.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

STEPS = {"sft": 6, "dpo": 4, "grpo": 3}
BATCH = {"sft": 8, "dpo": 4, "grpo": 2}  # rows, pairs and prompts
GROUP, NEW_TOKENS, RANK, RATE = 8, 96, 16, 1e-5


def variety(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [len(set(each[0]["content"].split())) / NEW_TOKENS for each in completions]


def write_rows(task: str, steps: int, gsm8k: Path, file: Path) -> None:
    """A pair's rejected reply is the answer to the next question."""
    with gsm8k.open() as lines:
        problems = list(map(json.loads, islice(lines, steps * BATCH[task] + 1)))
    with file.open("w") as rows:
        for problem, following in pairwise(problems):
            right, wrong = ([{"role": "assistant", "content": each["answer"]}] for each in (problem, following))
            replies = {"sft": {"completion": right}, "dpo": {"chosen": right, "rejected": wrong}, "grpo": {}}[task]
            print(json.dumps({"prompt": [{"role": "user", "content": problem["question"]}], **replies}), file=rows)


def lorafit_command(task: str, steps: int, model: str, rows: Path, output: Path) -> list[str]:
    words = [f"train.steps={steps}", f"train.batch_size={BATCH[task]}", f"lora.rank={RANK}", "data.shuffle=false"]
    words += [f"optimizer.lr={RATE}", "model.dtype=float32", "recompute.granularity=none"]
    if task == "grpo":
        words += [f"grpo.group_size={GROUP}", f"rollout.max_new_tokens={NEW_TOKENS}", "rollout.engine=transformers"]
        words += [f"grpo.reward={{name: '{Path(__file__).absolute()}:variety', style: trl}}"]
    flags = ["--model", model, "--data", str(rows), "--output", str(output)]
    return [sys.executable, "-m", "lorafit", task, *words, *flags]


def train_with_trl(task: str, steps: str, model: str, rows: str, output: str) -> None:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    settings: dict[str, Any] = {"max_steps": int(steps), "learning_rate": RATE, "output_dir": output}
    settings |= {"per_device_train_batch_size": BATCH[task] * (GROUP if task == "grpo" else 1)}
    settings |= {"model_init_kwargs": {"dtype": torch.float32}, "bf16": False, "gradient_checkpointing": False}
    settings |= {"use_cpu": not torch.cuda.is_available(), "report_to": [], "save_strategy": "no"}
    if task == "grpo":
        settings |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
    else:
        settings |= {"train_sampling_strategy": "sequential"}
    trainer = getattr(trl, f"{task.upper()}Trainer")(
        model,
        args=getattr(trl, f"{task.upper()}Config")(**settings),
        train_dataset=Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines()))),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        **({"reward_funcs": variety} if task == "grpo" else {}),
    )
    trainer.train()
    trainer.save_model(f"{output}/adapter")


def seconds_of(command: list[str], output: Path) -> float:
    start = time.monotonic()
    subprocess.run(command, check=True, stdout=sys.stderr)
    assert (output / "adapter/adapter_model.safetensors").is_file()
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--only", default=",".join(STEPS))
    parser.add_argument("--steps", type=int, help=f"by default {STEPS}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for task in args.only.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            rows, our_run, their_run = (Path(scratch, name) for name in ("rows.jsonl", "lorafit", "trl"))
            write_rows(task, steps := args.steps or STEPS[task], args.gsm8k, rows)
            ours = seconds_of(lorafit_command(task, steps, args.model, rows, our_run), our_run)
            code = f"import sys, {__spec__.name} as script; script.train_with_trl(*sys.argv[1:])"
            arguments = map(str, [task, steps, args.model, rows, their_run])
            theirs = seconds_of([sys.executable, "-c", code, *arguments], their_run)
            lines = list(map(json.loads, (our_run / "metrics.jsonl").read_text().splitlines()))
        parts = {name: sum(line.get(f"{name}_s", 0) for line in lines) for name in ("step", "sample", "train", "sync")}
        account = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in parts.items() if seconds)
        print(f"{task}: lorafit {ours:.0f} s ({account}), TRL {theirs:.0f} s: {theirs / ours:.2f} times", flush=True)


if __name__ == "__main__":
    main()
