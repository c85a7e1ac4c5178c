"""Keeps images' features on disk, so that the frozen tower encodes each image once for all ranks, epochs and runs."""

import logging
import os
import zlib
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from lorafit.errors import InputError

log = logging.getLogger(__name__)

LIMIT_VARIABLE = "LORAFIT_IMAGE_CACHE_GIB"
SLACK = 0.01  # A process counts the cache again whenever it has written this share of the limit.
CHECKSUM_BYTES = 4


class FeatureCache:
    """The least recently used features go first. Features show what is in an image, so each user has a folder."""

    def __init__(self, limit: float) -> None:
        from huggingface_hub import cached_assets_path

        self._limit, self._uncounted, self._is_full = limit, limit, False
        try:
            self._folder = cached_assets_path("lorafit", "images", str(os.getuid()))
            self._folder.chmod(0o700)
            (self._folder / "locks").mkdir(exist_ok=True)
        except OSError as error:
            fix = "set HF_ASSETS_CACHE to another folder"
            raise InputError(f"the cache of image features cannot be written ({error}); {fix}") from error

    def __contains__(self, key: str) -> bool:
        return self._file(key).exists()

    def lock(self, key: str) -> AbstractContextManager[object]:
        """Ranks that need the same image take turns, so that the first one encodes it for the rest."""
        return FileLock(self._folder / "locks" / key[:2])

    def get(self, key: str) -> Tensor | None:
        """A damaged file counts as missing."""
        with suppress(FileNotFoundError, SafetensorError):
            content = self._file(key).read_bytes()
            os.utime(self._file(key))
            if content[:CHECKSUM_BYTES] == _checksum(body := content[CHECKSUM_BYTES:]):
                return load(body)["features"]
        return None

    def put(self, key: str, features: Tensor) -> None:
        """Call it under the key's lock."""
        if self._is_full:
            return
        body, partial = save({"features": features.cpu().contiguous()}), self._folder / "locks" / f"{key[:2]}.partial"
        try:
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines([_checksum(body), body])
            partial.replace(self._file(key))
        except OSError as error:
            partial.unlink(missing_ok=True)
            self._is_full = True
            log.warning("No more image features are cached, so images are encoded each time (%s).", error)
        self._uncounted += len(body)
        if self._uncounted >= SLACK * self._limit:
            self._evict()

    def _file(self, key: str) -> Path:
        return self._folder / f"{key}.features"

    def _evict(self) -> None:
        files = []
        for path in self._folder.glob("*.features"):
            with suppress(FileNotFoundError):  # another process has just removed it
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total, self._uncounted = sum(size for _, size, _ in files), 0
        for _, size, path in sorted(files):
            if total <= (1 - SLACK) * self._limit:
                break
            path.unlink(missing_ok=True)
            total -= size


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(CHECKSUM_BYTES)
