"""Time and peak memory of tokenising short rows into the cache, and of loading them again.

python scripts/measure_data.py --rows 100000 1000000
"""

import argparse
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def write_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            row = {"prompt": f"What is {number} plus one?", "completion": f"It is {number + 1}."}
            file.write(json.dumps(row) + "\n")


def memory_gib() -> float:
    """Of this process and its workers, with the pages that they share counted once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children()]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**30


@contextmanager
def sampled_memory() -> Iterator[list[float]]:
    samples, done = [memory_gib()], threading.Event()

    def sample() -> None:
        while not done.wait(1):
            samples.append(memory_gib())

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()
    samples.append(memory_gib())


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def measure(model: str, path: Path, count: int) -> None:
    from lorafit.config.load import load_config
    from lorafit.data.chat.renderer import Renderer
    from lorafit.data.sft import load_sft

    write_rows(path, count)
    config = load_config(flags={"model.path": model, "data.train": str(path)})
    renderer = Renderer.new(config)
    for label in ("first load", "from the cache"):
        with sampled_memory() as samples:
            wall, cpu = time.perf_counter(), cpu_seconds()
            rows = load_sft(config, renderer).train
            wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
        print(
            f"{len(rows):>9,} rows, {rows.lengths.sum():>11,} tokens, {label:<14}: "
            f"{wall:6.1f} s, {cpu:6.1f} CPU s, peak {max(samples):.2f} GiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_ASSETS_CACHE"] = folder  # read when the hub's library is imported
        for count in arguments.rows:
            measure(arguments.model, Path(folder, f"{count}.jsonl"), count)


if __name__ == "__main__":
    main()
