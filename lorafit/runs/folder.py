"""The output folder: what is in it, and who may write there. Imports no torch."""

import glob
import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorafit.config.changes import flat_settings
from lorafit.config.load import SECTIONS
from lorafit.config.schema import Config
from lorafit.config.yaml_text import read_yaml
from lorafit.errors import InputError
from lorafit.runs.files import open_private, writing
from lorafit.runs.formats import upgrade_config
from lorafit.runs.ownership import ROLLOUTS_NAME, Ownership, in_the_way

# These decide the result. The layout, the sampler and the loggers belong to the machine that the run is on.
KEPT_ON_RESUME = (
    "data.", "lora.", "optimizer.", "eval.", "dpo.", "kto.", "grpo.", "train.batch_size", "train.epochs",
    "train.eval_every", "train.seed", "rollout.max_new_tokens", "rollout.temperature", "rollout.merge_lora",
)  # fmt: skip
UNSET_IF_ABSENT = ("data.train", "data.eval", "data.eval_fraction", "lora.from_adapter")
CHECKPOINT_NAME = re.compile(r"step-(\d+)")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.plan = self.path / "plan.json"
        self.result = self.path / "result.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.adapter = self.path / "adapter"
        self.rollouts = self.path / "rollouts"
        self.tensorboard = self.path / "tensorboard"
        self.wandb = self.path / "wandb"
        self.wandb_id = self.wandb / "run-id"
        self.logs = self.path / "logs"  # only ever appended to
        self.warnings = self.logs / "warnings.log"
        self.lock = self.path / ".lock"

    @classmethod
    def that_wrote(cls, adapter: Path) -> "RunFolder | None":
        """The run whose `adapter/` this folder is, if it is still in one."""
        run = cls(adapter.parent)
        return run if adapter == run.adapter and run.plan.is_file() else None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def settings(self) -> dict[str, Any]:
        """Read config.yaml, if there is one. It is not checked, as the files that it names may be gone."""
        if not self.config.is_file():
            return {}
        stored = read_yaml(self.config)
        if not isinstance(stored, dict) or not all(isinstance(stored.get(name, {}), dict) for name in SECTIONS):
            raise InputError(f"{self.config} is not a run's config: it should be sections of `key: value` lines")
        return upgrade_config(stored)

    def begun_with(self, task: str) -> dict[str, Any]:
        """Return the settings that a resume keeps unless its command states others, whatever the defaults now are."""
        settings = self.settings() if self.plan in Ownership(self.path) else {}
        kept: dict[str, Any] = defaultdict(dict, task=task)
        for key, value in flat_settings(settings).items() if settings.get("task") == task else ():
            if key.startswith(KEPT_ON_RESUME) and key not in UNSET_IF_ABSENT:
                section, name = key.split(".", 1)
                kept[section][name] = value
        return dict(kept) if len(kept) > 1 else {}

    def problems(self, config: Config, resume: bool, overwrite: bool) -> Iterator[str]:
        """Yield the reasons why this run may not be written here."""
        if self.path.exists() and not self.path.is_dir():
            yield f"output_dir: {self.path} is a file; name a folder"
            return
        if not self.contents():
            return
        if not resume and not overwrite:
            yield (
                f"output_dir: {self.path} is not empty; add --resume to continue its run or --overwrite to replace it, "
                "or name another folder with --output"
            )
            return
        owned = Ownership(self.path)
        if resume and self.plan not in owned and not owned.file.exists():
            yield f"output_dir: {self.path} holds files but no run to resume; name another folder"
            return
        if overwrite:
            yield from inputs_at_risk(config, owned.results())
        if files := self._obstacles(config, owned, overwrite):
            yield f"output_dir: {in_the_way(files)}, or name another folder with --output"

    def contents(self) -> set[Path]:
        """Logs and scratch files do not count: a start that fails before step 1 leaves them, and may be retried."""
        scratch = {self.logs, self.lock, self.path / "lost+found", *self.path.glob(".*partial")}
        return set(self.path.iterdir()) - {*scratch, *self.path.glob("sync-*")} if self.path.is_dir() else set()

    def _obstacles(self, config: Config, owned: Ownership, overwrite: bool) -> list[Path]:
        """Find the files that are not the run's, in places where it will write or remove."""
        paths, folders = {self.config, self.plan, self.metrics, self.result, self.adapter}, [self.checkpoints]
        for path in numbered(self.checkpoints, CHECKPOINT_NAME).values():
            if overwrite or not (path / "checkpoint.json").exists():  # a copied checkpoint may be resumed
                paths.add(path)
        if config.samples:
            paths.update(numbered(self.rollouts, ROLLOUTS_NAME).values())
            folders.append(self.rollouts)
        if "wandb" in config.train.loggers:
            paths.add(self.wandb_id)
        if overwrite:
            paths.update(owned.results())
        return [*filter(Path.is_file, folders), *(file for path in sorted(paths) for file in owned.foreign(path))]

    @contextmanager
    def claimed(self, config: Config, resume: bool, overwrite: bool) -> Iterator[None]:
        with self.locked():
            if problems := list(self.problems(config, resume, overwrite)):  # another run may have come and gone
                raise InputError(*problems)
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies, so it is never stale."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.lock, blocking=False)
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self.logs.chmod(0o700)
            lock.acquire()
        except Timeout:
            raise InputError(f"output_dir: another run is using {self.path}; stop it, or name another folder") from None
        except OSError as error:
            raise InputError(f"output_dir: {self.path} cannot be written: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def keeping_warnings(self, earlier: Iterable[str] = ()) -> Iterator[None]:
        """Append to the folder each warning that is logged meanwhile, after those that were shown `earlier`."""
        logger, handler = logging.getLogger("lorafit"), WarningsFile(self.warnings)
        for warning in earlier:
            handler.append(warning)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


class WarningsFile(logging.Handler):
    """Each start that has warnings gets a heading."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self.path = path
        self._heading = time.strftime("# Started %Y-%m-%d %H:%M:%S %z\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.append(record.getMessage())

    def append(self, text: str) -> None:
        with writing(self.path), open(self.path, "ab", opener=open_private) as file:
            file.write(f"{self._heading}{text}\n".encode(errors="backslashreplace"))
        self._heading = ""


def numbered(folder: Path, name: re.Pattern[str]) -> dict[int, Path]:
    """Return the entries that are named for a step, oldest first."""
    return dict(sorted((int(match[1]), path) for path in folder.glob("*") if (match := name.fullmatch(path.name))))


def inputs_at_risk(config: Config, results: list[Path]) -> Iterator[str]:
    doomed = {result.parent.resolve() / result.name for result in results}
    for key, value in _inputs(config):
        paths = [Path(match).resolve() for match in (value, *glob.glob(value, recursive=True))]  # noqa: PTH207
        if key.startswith("data."):  # a folder stands for the files in it
            paths += [entry for path in paths for entry in path.glob("*.jsonl")]
        if not doomed.isdisjoint(place for path in paths for place in (path, *path.parents)):
            yield f"{key}: --overwrite would remove {value}; name another folder with --output"


def _inputs(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each path that the run reads, with its key. A resume would need it again."""
    yield "model.path", config.model.path
    if config.lora.from_adapter:
        yield "lora.from_adapter", config.lora.from_adapter
    if config.distill.teacher:
        yield "distill.teacher", config.distill.teacher
    if (template := config.model.chat_template) and "{" not in template:
        yield "model.chat_template", template
    for key in ("train", "eval"):
        yield from ((f"data.{key}", source.path) for source in config.data.sources(key))
