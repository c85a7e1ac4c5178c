"""Held-out loss by batch size and epochs on small files: the study behind the defaults that follow the data.

    python scripts/small_files_study.py DATA_FOLDER

The folder holds gsm8k/train.jsonl, sft/alpaca_self_instruct_seed.json and sft/sharegpt_fastchat_identity.json, from
GSM8K, Stanford Alpaca and FastChat. Every other setting is the default.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import lorafit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, LONGEST_ROW = 24, 450  # characters, which keeps the study within half an hour on one core
ARMS = {48: [(32, 1), (8, 1), (2, 1), (4, 2)], 16: [(2, 1), (2, 4), (2, 8)]}  # rows: (batch size, epochs)


def read_rows(path: Path) -> list[dict]:
    text = path.read_text()
    rows = json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.splitlines()]
    rows = [row for row in rows if len(json.dumps(row)) <= LONGEST_ROW]
    random.Random(0).shuffle(rows)
    return rows


def main(folder: Path) -> None:
    files = {
        "GSM8K": folder / "gsm8k/train.jsonl",
        "Self-Instruct": folder / "sft/alpaca_self_instruct_seed.json",
        "FastChat": folder / "sft/sharegpt_fastchat_identity.json",
    }
    for task, path in files.items():
        rows = read_rows(path)
        for count, arms in ARMS.items():
            with tempfile.TemporaryDirectory() as output:
                sweep = lorafit.sft(
                    model=MODEL,
                    data={"train": rows[HELD_OUT : HELD_OUT + count], "eval": rows[:HELD_OUT]},
                    train={"eval_every": None},
                    sweep={"train": [{"batch_size": size, "epochs": epochs} for size, epochs in arms]},
                    output=output,
                )
                start = json.loads((sweep.points[0].output / "result.json").read_text())["start"]
            losses = [
                f"{arm}: {point.metrics[-1]['eval_loss']:.3f}" for arm, point in zip(arms, sweep.points, strict=True)
            ]
            print(f"RESULT {task}, {min(count, len(rows) - HELD_OUT)} rows: start {start:.3f}", *losses, sep="; ")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
