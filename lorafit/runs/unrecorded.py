"""Recognising lorafit's files where nothing lists them: in the run folders of version 0.1, and report pages."""

import json
import re
from pathlib import Path

PLAN_KEYS = {"loader", "layout", "recompute", "micro_batch_tokens"}
TOKENIZER = (
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|tekken)\.json|vocab\.(json|txt)|merges\.txt"
    r"|[\w.]+\.(model|tiktoken)|tokenization_\w+\.py|chat_template\.jinja|additional_chat_templates(/\w+\.jinja)?"
)
WRITTEN = re.compile(
    r"config\.yaml|plan\.json|metrics\.jsonl|rollouts/step-\d{6,}\.jsonl"
    r"|tensorboard/events\.out\.tfevents\.[^/]+|wandb/run-id"
    r"|checkpoints/step-\d{6,}(\.damaged)*(/(checkpoint\.json|state-\d{5}\.safetensors))?"
    rf"|adapter(/(adapter_config\.json|adapter_model\.safetensors|README\.md|generation_config\.json|{TOKENIZER}))?"
)


def unrecorded_run(folder: Path) -> tuple[list[Path], list[Path]]:
    """The paths and the trees that the run in `folder` wrote. There are none unless its plan.json is lorafit's."""
    if not _is_plan(folder / "plan.json"):
        return [], []
    patterns = ("*", "checkpoints/*", "checkpoints/*/*", "adapter/**/*", "rollouts/*", "tensorboard/*", "wandb/*")
    found = (path for pattern in patterns for path in folder.glob(pattern))
    paths = [path for path in found if WRITTEN.fullmatch(str(path.relative_to(folder))) and not path.is_symlink()]
    if (id_file := folder / "wandb/run-id") not in paths:
        return paths, []
    return paths, [path for path in folder.glob("wandb/*run-*") if path.name.endswith(f"-{id_file.read_text()}")]


def is_report(path: Path) -> bool:
    """Whether this is a page that `lorafit report` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<title>lorafit: " in file.read(1024)


def _is_plan(path: Path) -> bool:
    try:
        plan = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(plan, dict) and plan.keys() >= PLAN_KEYS
