"""Which files in a run folder the run wrote. Only those are ever removed or replaced, and only from here."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lorafit.errors import InputError, RunError
from lorafit.runs.files import PARTIAL, flush, replace_text, scratch_path, writing
from lorafit.runs.formats import unrecorded_run

RECORD = "lorafit-files.json"
REMOVED = ".lorafit-removed"
ROLLOUTS_NAME = re.compile(r"step-(\d{6,})\.jsonl")
# What a kill leaves of writing or removing an adapter or a checkpoint.
LEFTOVERS = [f"{name}*{end}" for name in (".adapter.", "checkpoints/.step-") for end in ("partial", "removed")]


class Record(BaseModel):
    """The paths are relative to the run folder, so that it can be moved or copied."""

    paths: list[Path]  # a folder here does not cover what is in it
    trees: list[Path]  # folders that a library fills, with all that is in them
    rollouts: int = 0  # the files in rollouts/ up to this step; listing them would make each step slower than the last


class Ownership:
    """A path is recorded before it is written and forgotten after it is removed, so a kill never disowns a file."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / RECORD
        paths, trees, self._rollouts = self._read() if self.file.exists() else (*unrecorded_run(folder), 0)
        self._rollouts = max([self._rollouts, *map(self._rollout_step, paths)])
        self._trees = set(trees)
        self._paths = {*filterfalse(self._rollout_step, paths), *trees, *filter(is_report, [folder / "report.html"])}

    def __contains__(self, path: Path) -> bool:
        is_rollout = 0 < self._rollout_step(path) <= self._rollouts
        return is_rollout or path in self._paths or not self._trees.isdisjoint(path.parents)

    def results(self) -> list[Path]:
        """List what the run wrote and is still there, less what lies inside another such path."""
        paths = self._paths | set(filter(self.__contains__, self.folder.glob("rollouts/*")))
        return sorted(path for path in paths if path.parent not in self._paths and os.path.lexists(path))

    def foreign(self, path: Path) -> list[Path]:
        """List the files at or under `path` that the run did not write."""
        if path.is_symlink():  # a link in place of a folder leads to files that the user has moved
            return [path] if path not in self or any(ours.parent == path for ours in self._paths) else []
        if path.is_dir():
            return [file for entry in sorted(path.iterdir()) for file in self.foreign(entry)]
        return [path] if path.exists() and path not in self and not path.name.endswith(PARTIAL) else []

    def claim(self, *paths: Path) -> None:
        """Call before writing these files."""
        self._refuse_foreign(paths)
        self._paths.update(filterfalse(self._rollout_step, paths))
        self._rollouts = max([self._rollouts, *map(self._rollout_step, paths)])
        self._save()

    def replace_folder(self, path: Path, write: Callable[[Path], object]) -> None:
        """`write` makes a new folder at the path that it is given, perhaps from another process. It then moves here."""
        staged = scratch_path(path) / path.name
        shutil.rmtree(staged.parent, ignore_errors=True)
        try:
            write(staged)
            self.remove(path)
            self.claim(path, *(path / entry.relative_to(staged) for entry in staged.rglob("*")))
            with writing(path):
                staged.rename(path)
                flush(path.parent)
        finally:
            shutil.rmtree(staged.parent, ignore_errors=True)

    @contextmanager
    def claiming_new(self, *folders: Path) -> Iterator[None]:
        """Record what appears in these folders meanwhile, for a library that chooses its own names."""
        before = {entry for folder in folders for entry in folder.glob("*")}
        try:
            yield
        finally:
            if new := {entry for folder in folders for entry in folder.glob("*")} - before:
                self._trees |= {entry for entry in new if entry.is_dir() and not entry.is_symlink()}
                self._paths |= new
                self._save()

    def rename(self, path: Path, new: Path) -> None:
        self.claim(new, *(new / ours.relative_to(path) for ours in self._under(path)))
        with writing(new):
            path.rename(new)
        self._forget([path])

    def remove(self, *paths: Path) -> None:
        """Remove all the paths, or none if one holds a file that is not the run's."""
        self._refuse_foreign(paths)
        for path in paths:
            with writing(path):
                if path.is_dir() and not path.is_symlink():  # it is renamed first, so no one finds half of it
                    shutil.rmtree(scratch_path(path, REMOVED), ignore_errors=True)
                    shutil.rmtree(path.rename(scratch_path(path, REMOVED)))
                else:
                    path.unlink(missing_ok=True)
        self._forget(paths)

    def remove_leftovers(self) -> None:
        for path in [path for pattern in LEFTOVERS for path in self.folder.glob(pattern)]:
            shutil.rmtree(path, ignore_errors=True)
        self._forget([path for path in self._paths if not os.path.lexists(path)])

    def _refuse_foreign(self, paths: Iterable[Path]) -> None:
        if files := [file for path in paths for file in self.foreign(path)]:
            raise RunError(f"{in_the_way(files)}, and continue with --resume")

    def _rollout_step(self, path: Path) -> int:
        """Return the step whose rollouts go in this file, or 0 for any other path."""
        match = ROLLOUTS_NAME.fullmatch(path.name)
        return int(match[1]) if match and path.parent == self.folder / "rollouts" else 0

    def _under(self, path: Path) -> list[Path]:
        return [ours for ours in self._paths if ours.is_relative_to(path)]

    def _forget(self, paths: Iterable[Path]) -> None:
        gone = set(paths)
        self._paths = {ours for ours in self._paths - gone if gone.isdisjoint(ours.parents)}
        self._trees &= self._paths
        while self._rollouts and self.folder / f"rollouts/step-{self._rollouts:06}.jsonl" in gone:
            self._rollouts -= 1
        self._save()

    def _read(self) -> tuple[list[Path], list[Path], int]:
        try:
            record = Record.model_validate_json(self.file.read_bytes())
        except (OSError, ValidationError):
            record = None
        if record is None or not all(map(_leads_inside, record.paths + record.trees)):
            raise InputError(
                f"output_dir: {self.file} is not a readable list of the run's files. "
                "Remove it, and they will be recognised by their names."
            )
        paths, trees = ([self.folder / path for path in some] for some in (record.paths, record.trees))
        return paths, trees, record.rollouts

    def _save(self) -> None:
        paths = sorted(path.relative_to(self.folder) for path in self._paths - self._trees)
        trees = sorted(path.relative_to(self.folder) for path in self._trees)
        record = Record(paths=paths, trees=trees, rollouts=self._rollouts)
        replace_text(self.file, record.model_dump_json(indent=1) + "\n")


def is_report(path: Path) -> bool:
    """Whether this is a page that `lorafit report` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<title>lorafit: " in file.read(1024)


def in_the_way(files: list[Path]) -> str:
    others = f" (and {len(files) - 1:,} more)" if len(files) > 1 else ""
    return f"{files[0]}{others} is in the run's way, but was not written by it; move it elsewhere"


def _leads_inside(path: Path) -> bool:
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
