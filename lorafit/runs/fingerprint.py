"""What a checkpoint knows its model and its data by: their content, so that both may move."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorafit.adapters.peft_config import WEIGHTS_FILE
from lorafit.errors import InputError
from lorafit.models.files import read_json, weight_files

SAMPLE_BYTES, SAMPLE_EVERY = 1 << 14, 1 << 24
READERS = 16  # the reads are small and many, and network storage answers each slowly
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def model_fingerprint(folder: Path) -> str:
    """Of config.json and a sample of every tensor, however they are sharded. Reading all would take minutes."""
    with ThreadPoolExecutor(READERS) as pool:
        tensors = sorted(tensor for file in pool.map(_tensor_digests, weight_files(folder)) for tensor in file)
    return hashlib.sha256(_settings(folder) + json.dumps(tensors).encode()).hexdigest()


def adapter_fingerprint(folder: Path) -> str | None:
    """Of a PEFT adapter's weights; None if there are none."""
    if not (folder / WEIGHTS_FILE).is_file():
        return None
    with (folder / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_1_model_fingerprint(folder: Path) -> str:
    """Of config.json and 16 places in each file, which may all miss the tensors that a merge changes."""
    digest = hashlib.sha256(_settings(folder))
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(16):
                digest.update(os.pread(file.fileno(), 1 << 16, size * sample // 16))
    return digest.hexdigest()


def _settings(folder: Path) -> bytes:
    config = read_json(folder / "config.json")
    settings = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    return json.dumps(settings, sort_keys=True).encode()


def _tensor_digests(path: Path) -> list[tuple[str, str]]:
    """Read by offset: safetensors maps the file, and the system would then read megabytes around each sample."""
    digests = []
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        try:
            header = json.loads(file.read(length))
        except ValueError as error:
            raise InputError(f"{path} is damaged or incomplete: its header is unreadable") from error
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            digest = hashlib.sha256(f"{entry['dtype']} {entry['shape']}".encode())
            for offset in range(start, end, SAMPLE_EVERY):
                digest.update(os.pread(file.fileno(), min(SAMPLE_BYTES, end - offset), offset))
            digests.append((name, digest.hexdigest()))
    return digests
