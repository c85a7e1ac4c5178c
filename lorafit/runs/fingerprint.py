"""A checkpoint knows its base model and its reference by their content, so that both may move."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorafit.adapters.peft_config import PICKLED_FILE, WEIGHTS_FILE
from lorafit.errors import InputError
from lorafit.models.files import read_json, weight_files

SAMPLE_BYTES, SAMPLE_EVERY = 1 << 14, 1 << 24
READERS = 16  # the reads are small and many, and network storage answers each slowly
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def model_fingerprint(folder: Path) -> str:
    """Hash config.json and a sample of every tensor, however they are sharded. Reading all would take minutes."""
    with ThreadPoolExecutor(READERS) as pool:
        tensors = sorted(tensor for file in pool.map(_tensor_digests, weight_files(folder)) for tensor in file)
    return hashlib.sha256(model_settings(folder) + json.dumps(tensors).encode()).hexdigest()


def adapter_fingerprint(folder: Path) -> str | None:
    """Hash a PEFT adapter's tensors, whatever their order or the file's metadata. Without any, return None."""
    if not (folder / WEIGHTS_FILE).is_file():
        return _pickled_fingerprint(folder) if (folder / PICKLED_FILE).is_file() else None
    tensors = sorted(_tensor_digests(folder / WEIGHTS_FILE, every=SAMPLE_BYTES))
    return hashlib.sha256(json.dumps(tensors).encode()).hexdigest()


def _pickled_fingerprint(folder: Path) -> str:
    from lorafit.adapters.peft_tables import adapter_tensors  # only torch reads such a file

    digest = hashlib.sha256()
    for name, tensor in sorted(adapter_tensors(folder).items()):
        digest.update(name.encode() + tensor[:].float().contiguous().numpy().tobytes())
    return digest.hexdigest()


def model_settings(folder: Path) -> bytes:
    config = read_json(folder / "config.json")
    settings = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    return json.dumps(settings, sort_keys=True).encode()


def _tensor_digests(path: Path, every: int = SAMPLE_EVERY) -> list[tuple[str, str]]:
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
            for offset in range(start, end, every):
                digest.update(os.pread(file.fileno(), min(SAMPLE_BYTES, end - offset), offset))
            digests.append((name, digest.hexdigest()))
    return digests
