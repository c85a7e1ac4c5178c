"""metrics.jsonl: one line for each step."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorafit.runs.files import open_private, replace_text, writing


def as_json(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def append_metrics(path: Path, metrics: dict[str, float]) -> None:
    line = json.dumps(as_json(metrics))
    with writing(path), open(path, "a", encoding="utf-8", opener=open_private) as file:
        file.write(line + "\n")


def read_metrics(path: Path, step: float = math.inf) -> list[dict[str, Any]]:
    """The lines up to `step`, less one that a kill left half-written."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            if (metrics := json.loads(line))["step"] <= step:
                kept.append(metrics)
    return kept


def rewind_metrics(path: Path, step: int) -> None:
    """Drop what came after a checkpoint: those steps are about to be taken again."""
    replace_text(path, "".join(json.dumps(metrics) + "\n" for metrics in read_metrics(path, step)))
