"""Several models' scores on the same rows, and whether their differences are beyond noise. Imports no torch."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from lorafit.runs.score import Figure, Scores

type Rows = dict[int, float]  # a score by the row's number

LOWER_IS_BETTER = ("loss", "teacher_kl")
MUCH_CUT = 0.1


class Difference(BaseModel):
    """One model's scores less another's, paired row by row, so that they are surer than the two models' own."""

    against: str
    scores: dict[str, Figure] = {}
    verdict: Literal["better", "worse", "within noise"] = "within noise"  # by the main metric
    fixed: int | None = None  # the rows whose reward rose
    broken: int | None = None  # the rows whose reward fell


class ModelResult(BaseModel):
    name: str
    step: int | None = None
    base: str | None = None  # None for a base
    previous: str | None = None  # the adapter before it in the table
    parent: str | None = None  # the adapter that it continued
    scores: dict[str, Figure] = {}
    differences: dict[str, Difference] = {}  # from each of those three, by name
    truncated_fraction: float | None = None  # the share of its answers that were cut off
    reward_failures: int = 0  # the answers on which the reward failed
    confusion: dict[str, dict[str, int]] | None = None  # how often each reference got each answer

    @property
    def nearest(self) -> Difference | None:
        """The difference that says what this adapter's own training did."""
        return self.differences.get(self.parent or self.base or "")


class Change(BaseModel):
    """A row whose reward differs between a model and the one that it started from."""

    model: str
    against: str
    kind: Literal["fixed", "broken"]
    prompt: str
    before: str
    after: str
    wanted: str | None
    image_names: list[str] = []


class Comparison(BaseModel):
    """One adapter beside its base, as the top of `eval --json` has it."""

    metric: str
    examples: int
    base: Figure
    adapter: Figure
    difference: Figure
    more: list["Comparison"] = []  # by other metrics


class EvalResult(BaseModel):
    """What `lorafit eval` found. `result[name]` is one model's part."""

    metric: str  # the verdicts go by it: the reward if there is one
    rows: dict[str, int]  # how many rows each metric covers
    models: list[ModelResult]
    by: dict[str, "EvalResult"] = {}  # the same for each value of the `by` column
    changes: list[Change] = []  # a few of each kind
    output: Path | None = None

    def __getitem__(self, name: str) -> ModelResult:
        return {model.name: model for model in self.models}[name]

    def comparison(self, name: str, against: str) -> Comparison:
        own, other, change = self[name].scores, self[against].scores, self[name].differences[against].scores
        first, *more = (
            Comparison(metric=each, examples=self.rows[each], base=other[each], adapter=own[each], difference=figure)
            for each, figure in change.items()
        )
        return first.model_copy(update={"more": more})


def compare(
    models: Sequence[ModelResult], passes: Sequence[Mapping[str, Scores]], only: Iterable[int] | None = None
) -> EvalResult:
    """Fill in the scores and differences of `models`, on all the rows or `only` these.

    Each of `passes` has every model's scores on one set of rows, with the leading metric first. A row on which any
    model lacks that is left out for all. The last pass has the main metric.
    """
    results = {model.name: model.model_copy(update={"scores": {}, "differences": {}}) for model in models}
    counts: dict[str, int] = {}
    for scores in passes:
        names = list(dict.fromkeys(name for each in scores.values() for name in each.values))
        main, rows = names[0], common_rows(scores, only)
        for name in names if rows else ():
            values = {model: _by_row(each, name, rows) for model, each in scores.items() if name in each.values}
            counts[name] = max(map(len, values.values()))
            for model, own in values.items():
                _add(results[model], name, own, values, name == main)
    return EvalResult(metric=main, rows=counts, models=list(results.values()))


def common_rows(scores: Mapping[str, Scores], only: Iterable[int] | None = None) -> list[int]:
    leading = [next(iter(each.values.values())) for each in scores.values()]
    rows = range(len(leading[0])) if only is None else only
    return [row for row in rows if all(values[row] is not None for values in leading)]


def _by_row(scores: Scores, name: str, rows: Sequence[int]) -> Rows:
    values = {name: [scores.values[name][row] for row in rows]}
    weights = {name: [scores.weights[name][row] for row in rows]} if name in scores.weights else {}
    pairs = zip(rows, Scores(values, weights).by_row(name), strict=True)
    return {row: value for row, value in pairs if value is not None}


def _add(model: ModelResult, name: str, own: Rows, values: Mapping[str, Rows], is_main: bool) -> None:
    if own:
        model.scores[name] = Figure.of(list(own.values()))
    for other in dict.fromkeys(filter(None, (model.base, model.previous, model.parent))):
        theirs = values.get(other, {})
        if not (changes := [value - theirs[row] for row, value in own.items() if row in theirs]):
            continue
        difference = model.differences.setdefault(other, Difference(against=other))
        figure = difference.scores[name] = Figure.of_changes(changes)
        if is_main:
            has_gained = (figure.mean > 0) != (name in LOWER_IS_BETTER)
            difference.verdict = ("better" if has_gained else "worse") if figure.is_beyond_noise else "within noise"
        if name == "reward":
            difference.fixed, difference.broken = sum(each > 0 for each in changes), sum(each < 0 for each in changes)


def as_text(figure: Figure | None, signed: bool = False) -> str:
    if figure is None:
        return ""
    mean = f"{figure.mean:+z.4f}" if signed else f"{figure.mean:z.4f}"
    return mean if figure.standard_error is None else f"{mean} ± {figure.standard_error:.4f}"


def table(result: EvalResult, with_parts: bool = True) -> tuple[list[str], list[list[str]]]:
    """Return the heading and the cells of the table that the terminal and the page both show."""
    heading = ["score", "model", "mean", "vs base", "vs the model before", "cut"]
    lines = []
    for name in sorted(
        (each for each in result.rows if with_parts or "/" not in each), key=lambda name: name != result.metric
    ):
        for number, model in enumerate(result.models):
            changes = [model.differences.get(other or "") for other in (model.base, model.previous)]
            figures = [change.scores.get(name) if change else None for change in changes]
            cells = [as_text(each, signed=True) + " *" * bool(each and each.is_beyond_noise) for each in figures]
            cut = model.truncated_fraction if name == "reward" else None
            label = "" if number else name
            lines.append(
                [label, model.name, as_text(model.scores.get(name)), *cells, "" if cut is None else f"{cut:.0%}"]
            )
    used = [column for column in range(len(heading)) if any(line[column] for line in lines)]
    return [heading[column] for column in used], [[line[column] for column in used] for line in lines]


def verdicts(result: EvalResult) -> list[str]:
    """Say in words how each adapter compares with each of the others that it is paired with."""
    sentences = []
    for model in result.models:
        for other, change in model.differences.items():
            named = f"{other}, which it continued" if other == model.parent else other
            if change.verdict == "within noise":
                words = f"{model.name} is within noise of {named}"
            else:
                words = f"{model.name} is {change.verdict} than {named}, beyond noise"
            figure = change.scores.get(result.metric)
            rows = "" if change.fixed is None else f"; rows fixed {change.fixed:,}, broken {change.broken:,}"
            if figure and figure.p_value and figure.is_far and not figure.is_beyond_noise:
                rows += f", which is too few to be sure (p = {figure.p_value:.2f})"
            sentences.append(f"{words}: {result.metric} {as_text(figure, signed=True)}{rows}.")
    cut = [
        f"{each.truncated_fraction:.0%} of {each.name}'s"
        for each in result.models
        if (each.truncated_fraction or 0) > MUCH_CUT
    ]
    if cut:
        sentences.insert(
            0, f"Answers were cut off at eval.max_new_tokens, which may lower their scores: {', '.join(cut)}."
        )
    if failed := [f"{each.reward_failures:,} of {each.name}'s" for each in result.models if each.reward_failures]:
        sentences.insert(0, f"The reward failed on some answers, which score 0 or are left out: {', '.join(failed)}.")
    return sentences
