"""Time three epochs on images with SmolVLM-256M-Instruct, in TRL and in lorafit, with the tower frozen in both.

    python -m scripts.measure_images [--images 8] [--repeats 1]

Both train LoRA of one rank on the decoder's projections, in fp32, at one batch size, with no gradient checkpointing.
A time runs from a loaded decoder to the last step. So lorafit's includes reading the rows and loading its tower, and
its caches start empty. The first losses show that both compute the same thing.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

import lorafit

MODEL, IMAGE_KWARGS = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
PARTS = Path(__file__).parent.parent / "recipes/data/parts/train"
EPOCHS, BATCH, RANK, LR = 3, 4, 16, 1e-4


def read_rows(count: int) -> list[dict]:
    rows = map(json.loads, (PARTS / "metadata.jsonl").read_text().splitlines()[:count])
    return [
        {
            "image": str(PARTS / row["file_name"]),
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]


def time_trl(rows: list[dict], scratch: str) -> tuple[float, float]:
    settings = SFTConfig(
        scratch,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=LR,
        max_length=None,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
        settings,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=AutoProcessor.from_pretrained(MODEL, **IMAGE_KWARGS),
        peft_config=LoraConfig(r=RANK, target_modules=r".*text_model.*_proj"),
    )
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began, trainer.state.log_history[0]["loss"]


def time_lorafit(rows: list[dict], scratch: str) -> tuple[float, float]:
    os.environ["HF_ASSETS_CACHE"] = scratch  # where the rank keeps the features
    model = {"path": MODEL, "dtype": "float32", "image_kwargs": IMAGE_KWARGS}
    with lorafit.Engine(model, nproc=1, recompute={"granularity": "none"}) as engine:
        adapter, losses = engine.adapter(rank=RANK), []
        began = time.perf_counter()
        data = [datum for row in rows for datum in engine.render(row)]
        for batch in [*batched(data, BATCH)] * EPOCHS:
            weights = [np.append(datum.weights[:-1], 1) for datum in batch]  # TRL also trains the last line break
            targets = sum(each.sum() for each in weights)
            pairs = zip(batch, weights, strict=True)
            adapter.forward_backward([lorafit.Datum(d.tokens, own / targets, images=d.images) for d, own in pairs])
            losses.append(adapter.step(LR).loss)
        return time.perf_counter() - began, losses[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    for _ in range(args.repeats):
        seconds = {}
        for name, measure in {"TRL": time_trl, "lorafit": time_lorafit}.items():
            with tempfile.TemporaryDirectory() as scratch:
                seconds[name], loss = measure(read_rows(args.images), scratch)
            print(f"{name}: {seconds[name]:.1f} s; the first loss is {loss:.4f}", flush=True)
        print(f"lorafit is {seconds['TRL'] / seconds['lorafit']:.2f}x as fast", flush=True)


if __name__ == "__main__":
    main()
