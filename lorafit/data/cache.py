"""Keeps each source's tokens on disk between runs, checks them before use, and removes the least recently used."""

import errno
import fcntl
import math
import os
import shutil
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lorafit.data.encoding import EncodingJob
from lorafit.data.store import Store, has_changed_images
from lorafit.errors import InputError

LIMIT_VARIABLE = "LORAFIT_TOKEN_CACHE_GIB"
DEFAULT_LIMIT_GIB = 20
CHECKSUMS = "checksums"
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre mounted without it


def cached_store(job: EncodingJob) -> Store:
    """Returns the job's tokens. If several processes ask at once, one builds the entry while the others wait."""
    from huggingface_hub import cached_assets_path

    limit = limit_bytes(LIMIT_VARIABLE)
    try:
        entry = cached_assets_path("lorafit", "tokens", f"{job.key()}-{os.getuid()}")
        entry.chmod(0o700)  # it holds the rows, so users who share a cache each have entries of their own
        with FileLock(entry / "lock"):
            damaged = (entry / "whole").exists() and not _is_sound(entry / "whole")
            if built := damaged or not (entry / "whole").exists() or has_changed_images(entry / "whole"):
                _build(job, entry)
            store = Store(entry / "whole", job.table.fingerprint)
            _mark_in_use(entry, store)
        if built:
            _evict(entry.parent, limit)
    except OSError as error:
        fix = "set HF_ASSETS_CACHE to another folder"
        raise InputError(f"the token cache cannot be written ({error}); {fix}") from error
    if damaged:
        store.notes.append(f"the token cache in {entry} was damaged, and has been rebuilt")
    return store


def limit_bytes(variable: str) -> float:
    text = os.environ.get(variable) or DEFAULT_LIMIT_GIB
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"{variable}: should be a number of GiB, such as {DEFAULT_LIMIT_GIB}, not {text!r}")
    return limit * 2**30


def _build(job: EncodingJob, entry: Path) -> None:
    _empty(entry)
    partial = entry / "partial"
    partial.mkdir(0o700)
    try:
        job.write(partial)
        (partial / CHECKSUMS).write_bytes(_checksums(partial))
        for file in partial.iterdir():
            file.chmod(0o600)
        partial.rename(entry / "whole")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _empty(entry: Path) -> None:
    """Removes an entry's tokens. Its lock files stay, as another process may be waiting on them."""
    for folder in (entry / "whole", entry / "partial"):
        if folder.exists():
            shutil.rmtree(folder)


def _is_sound(folder: Path) -> bool:
    try:
        return (folder / CHECKSUMS).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    lines = []
    for path in sorted(set(folder.iterdir()) - {folder / CHECKSUMS}):
        checksum = 0
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                checksum = zlib.crc32(piece, checksum)
            lines.append(f"{path.name} {file.tell()} {checksum:08x}\n")
    return "".join(lines).encode()


def _mark_in_use(entry: Path, store: Store) -> None:
    """Holds a shared lock while the store lives: on NFS, removing a mapped file would crash the run that maps it."""
    descriptor = os.open(entry / "readers", os.O_RDWR | os.O_CREAT, 0o666)
    weakref.finalize(store, os.close, descriptor)
    os.utime(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except OSError as error:
        if error.errno not in NO_FLOCK:  # without locks, `_remove_if_idle` removes nothing
            raise


def _evict(root: Path, limit: float) -> None:
    """Removes the least recently used entries until the rest fit. Those in use stay, even over the limit."""
    entries = []
    for entry in root.iterdir():
        with suppress(FileNotFoundError, PermissionError):  # another process has just removed it, or it is not ours
            entry.chmod(0o700)
            if size := sum(path.stat().st_size for path in entry.glob("*/*")):
                entries.append((max(path.stat().st_mtime for path in entry.iterdir()), size, entry))
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries):
        if total > limit and _remove_if_idle(entry):
            total -= size


def _remove_if_idle(entry: Path) -> bool:
    try:
        with FileLock(entry / "lock", timeout=0), (entry / "readers").open("ab") as readers:
            fcntl.flock(readers, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _empty(entry)
    except (Timeout, OSError):  # it is in use, or is another user's
        return False
    return True
