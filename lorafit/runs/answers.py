"""An evaluation's answers. They stay on disk, in a file for each model, and are read a row at a time."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

from lorafit.errors import InputError
from lorafit.runs.comparison import Change, EvalResult, table, verdicts
from lorafit.runs.files import open_private, scratch_path, writing
from lorafit.runs.report import page_template

type Line = dict[str, Any]
type Row = dict[str, list[Line]]  # each model's answers to one prompt

ANSWERS, PAGE = "answers.jsonl", "report.html"
PAGE_MARK = b"<title>lorafit eval"
MOST_LABELS, LONGEST_LABEL, OTHER = 12, 60, "(other)"
ROWS_OF_A_KIND, LONGEST_TEXT = 300, 4000  # on the page, which must stay small enough to open


@dataclass(frozen=True)
class AnswerFiles:
    files: Mapping[str, Path]  # by model
    samples: int

    def rows(self) -> Iterator[Row]:
        with ExitStack() as stack:
            readers = [batched(stack.enter_context(path.open("rb")), self.samples) for path in self.files.values()]
            for groups in zip(*readers, strict=True):
                yield {model: list(map(json.loads, lines)) for model, lines in zip(self.files, groups, strict=True)}

    def changes(self, result: EvalResult, count: int) -> list[Change]:
        """Return the first `count` fixed and broken rows of each adapter, against the model that it started from."""
        pairs = [(model.name, model.nearest.against) for model in result.models if model.nearest]
        found: dict[tuple[str, str], list[Change]] = {
            (name, kind): [] for name, _ in pairs for kind in ("fixed", "broken")
        }
        for row in self.rows() if count else ():
            for name, other in pairs:
                if (kind := _change(row, name, other)) and len(found[name, kind]) < count:
                    # Of several answers, those are shown that differ most.
                    old, new = (sorted(row[each], key=lambda line: line["reward"] or 0) for each in (other, name))
                    before, after = (old[0], new[-1]) if kind == "fixed" else (old[-1], new[0])
                    texts = {"before": before["completion"], "after": after["completion"], "wanted": after["reference"]}
                    asked = {"prompt": after["prompt"], "image_names": after.get("image_names", [])}
                    found[name, kind].append(Change(model=name, against=other, kind=kind, **asked, **texts))
        return [change for changes in found.values() for change in changes]

    def spread(self, model: str, base: str, count: int, total: int) -> list[Line]:
        """Return two models' answers to `count` of the `total` rows, spread evenly, since a file may be sorted."""
        chosen = {number * total // count for number in range(count)}
        pairs = ((row[base][0], row[model][0]) for number, row in enumerate(self.rows()) if number in chosen)
        return [
            {
                "prompt": new["prompt"],
                "base": old["completion"],
                "adapter": new["completion"],
                "wanted": new["reference"],
            }
            for old, new in pairs
        ]

    def confusion(self) -> dict[str, dict[str, dict[str, int]]]:
        """For each model, count its answers by the row's reference. It is empty unless a few references repeat."""
        labels: dict[str, str] = {}
        row_count = 0
        for row_count, row in enumerate(self.rows(), 1):  # noqa: B007
            reference = next(iter(row.values()))[0]["reference"]
            if reference is None or len(reference) > LONGEST_LABEL or len(labels) > MOST_LABELS:
                return {}
            labels.setdefault(_squeezed(reference), reference.strip())
        if not 1 < len(labels) <= min(MOST_LABELS, row_count / 1.5):
            return {}
        counts: dict[str, dict[str, Counter[str]]] = {model: defaultdict(Counter) for model in self.files}
        for row in self.rows():
            for model, lines in row.items():
                for line in lines:
                    wanted = labels[_squeezed(line["reference"])]
                    # An answer that is no label by its text may still be the right one by the reward.
                    given = labels.get(_squeezed(line["completion"].rpartition("</think>")[2]))
                    counts[model][wanted][given or (wanted if line["reward"] == 1 else OTHER)] += 1
        order = sorted(labels.values())
        return {
            model: {wanted: {given: own[wanted][given] for given in (*order, OTHER)} for wanted in order}
            for model, own in counts.items()
        }

    def write(self, folder: Path, result: EvalResult, by: str | None) -> None:
        """Each file appears whole."""
        answers, page = scratch_path(folder / ANSWERS), scratch_path(folder / PAGE)
        pairs = [(model.name, other) for model in result.models for other in model.differences]
        left_off: Counter[str] = Counter()
        parts = page_template("answers.html.jinja").generate(
            result=result,
            table=table,
            verdicts=verdicts(result),
            by=by,
            pairs=pairs,
            rows=self._shown(result, pairs, left_off),
            left_off=left_off,
            longest=LONGEST_TEXT,
        )
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with open(answers, "wb", opener=open_private) as file:
                    for path in self.files.values():
                        with path.open("rb") as source:
                            shutil.copyfileobj(source, file)
                with page.open("w", encoding="utf-8", errors="backslashreplace") as text:
                    text.writelines(parts)
                page.replace(folder / PAGE)
                answers.replace(folder / ANSWERS)
            finally:
                answers.unlink(missing_ok=True)
                page.unlink(missing_ok=True)

    def _shown(
        self, result: EvalResult, pairs: Sequence[tuple[str, str]], left_off: Counter[str]
    ) -> Iterator[tuple[Row, list[str]]]:
        """Yield the rows for the page, each with the classes by which it is filtered. Count those that do not fit."""
        nearest = {(model.name, model.nearest.against) for model in result.models if model.nearest}
        shown: Counter[str] = Counter()
        for row in self.rows():
            kinds = {number: kind for number, pair in enumerate(pairs) if (kind := _change(row, *pair))}
            classes = [f"{kind}-{number}" for number, kind in kinds.items()]
            classes += sorted({kind for number, kind in kinds.items() if pairs[number] in nearest})
            rarest = min(classes, key=shown.__getitem__, default="same")
            if shown[rarest] < ROWS_OF_A_KIND:
                shown.update(classes or ["same"])
                yield row, classes
            else:
                left_off["rows"] += 1


def check_output(folder: Path) -> None:
    """Only the files of an earlier evaluation are ever replaced."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output: {folder} is a file. Name a folder.")
    if not (taken := [path for path in (folder / ANSWERS, folder / PAGE) if path.exists()]):
        return
    if (folder / PAGE).is_file():
        with (folder / PAGE).open("rb") as file:
            if PAGE_MARK in file.read(1024):
                return
    raise InputError(f"--output: {taken[0]} is not from `lorafit eval`, and would be replaced. Name another folder.")


def _change(row: Row, model: str, other: str) -> Any:
    """Return `fixed` or `broken` if the model's reward on this row is not the other's. The row may be left out."""
    rewards = {name: [line["reward"] for line in lines if line["reward"] is not None] for name, lines in row.items()}
    if not all(rewards.values()):
        return None
    own, theirs = fmean(rewards[model]), fmean(rewards[other])
    return "fixed" if own > theirs else "broken" if own < theirs else None


def _squeezed(text: str) -> str:
    return "".join(text.split())
