"""A sweep's output folder: a run folder for each point, a record of them all, and a report. Imports no torch."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.runs.files import replace_text
from lorafit.runs.folder import RunFolder, inputs_at_risk
from lorafit.runs.formats import upgrade_sweep
from lorafit.runs.ownership import Ownership, in_the_way

RECORD = "sweep.json"


class Outcome(BaseModel):
    """How one point went."""

    name: str = Field(pattern=r"^\w[\w.-]*$")  # it names a folder inside the sweep's
    settings: dict[str, Any]
    status: Literal["waiting", "unfinished", "failed", "done"] = "waiting"
    error: str | None = None
    metrics: dict[str, float | None] = {}  # the delivered step's, or until then the last step's


class SweepRecord(BaseModel):
    format_version: Literal[2] = 2
    defaults: dict[str, Any] = {}  # the defaults that the sweep began with, where today's differ
    metric: str | None = None  # the points are ranked by it
    best: str | None = None
    points: list[Outcome]


def read_sweep(folder: Path) -> SweepRecord | None:
    """Return None if the folder holds no sweep. A user's own sweep.json is not one."""
    file = folder / RECORD
    if not file.is_file() or file not in Ownership(folder):
        return None
    try:
        return SweepRecord.model_validate(upgrade_sweep(json.loads(file.read_bytes())))
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{file} is damaged, or of a newer lorafit. Remove it; the points are not affected.") from None


def point_begun_with(config: Config, name: str) -> dict[str, Any]:
    """Return the settings that a resumed point keeps. A new point takes the defaults that the others had."""
    record = read_sweep(Path(config.output_dir))
    return RunFolder(Path(config.output_dir, name)).begun_with(config.task) or (record.defaults if record else {})


def runs_in(path: Path) -> list[Path]:
    """A sweep stands for those of its points that have taken a step, and anything else for itself."""
    record = read_sweep(path)
    points = [path / point.name for point in record.points] if record else []
    return [point for point in points if RunFolder(point).metrics.is_file()] or [path]


class SweepFolder(RunFolder):
    """It has a run folder's lock and logs. `configs` are those of the points, and `keys` the swept ones."""

    def __init__(self, path: str | Path, configs: Sequence[Config], keys: Sequence[str]) -> None:
        super().__init__(path)
        self.record, self.report = self.path / RECORD, self.path / "report.html"
        self._configs, self._keys = configs, keys
        self._points = [Path(config.output_dir) for config in configs]

    def problems(self, config: Config, resume: bool, overwrite: bool) -> Iterator[str]:
        """Yield the reasons why this sweep may not be written here."""
        if self.path.exists() and not self.path.is_dir():
            yield from super().problems(config, resume, overwrite)
            return
        # A start that failed leaves only logs in its point's folder.
        used = [entry for entry in self.contents() if not entry.is_dir() or RunFolder(entry).contents()]
        if used and not resume and not overwrite:
            yield (
                f"output_dir: {self.path} is not empty; add --resume to continue its sweep or --overwrite to replace "
                "it, or name another folder with --output"
            )
            return
        owned, earlier = Ownership(self.path), read_sweep(self.path)
        if resume and earlier and set(keys := earlier.points[0].settings) != set(self._keys):
            yield (
                f"--sweep: {self.path} is a sweep of {', '.join(keys)}. --resume may add or drop values, but not keys; "
                "name another folder with --output"
            )
        if resume and not earlier and used and (self.plan in owned or set(used).isdisjoint(self._points)):
            yield f"output_dir: {self.path} holds files but no sweep to resume; name another folder"
        for point, each in zip(self._points, self._configs, strict=True):
            yield from RunFolder(point).problems(each, resume, overwrite)
        files = owned.foreign(self.record) + owned.foreign(self.report)
        if overwrite:
            results = {path: of for of in map(Ownership, [self.path, *self._all_points()]) for path in of.results()}
            files += [file for path, of in results.items() for file in of.foreign(path)]
            for each in self._configs:
                yield from inputs_at_risk(each, list(results))
        if files:
            yield f"output_dir: {in_the_way(files)}, or name another folder with --output"

    def clear(self, but: Path) -> None:
        """Remove the earlier results, all at once: a resume would take any that were left for this sweep's."""
        for point in self._all_points():
            if point != but and (owned := Ownership(point)).results():
                with RunFolder(point).locked():
                    owned.remove(*owned.results())
        owned = Ownership(self.path)
        owned.remove(*owned.results())

    def write_record(self, record: SweepRecord) -> None:
        self._write(self.record, record.model_dump_json(indent=1) + "\n")

    def write_report(self) -> Path | None:
        from lorafit.runs.report import report_page

        if (runs := runs_in(self.path)) == [self.path]:
            return None
        self._write(self.report, report_page(runs))
        return self.report

    def _write(self, file: Path, text: str) -> None:
        Ownership(self.path).claim(file)
        replace_text(file, text, private=file != self.report)

    def _all_points(self) -> list[Path]:
        """Return the folders of this sweep's points, and those of the earlier one."""
        earlier = read_sweep(self.path)
        recorded = [self.path / point.name for point in earlier.points] if earlier else []
        return [point for point in dict.fromkeys([*self._points, *recorded]) if point.is_dir()]
