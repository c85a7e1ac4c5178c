"""`lorafit eval`, and what it shows."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lorafit.cli.arguments import SETTING, Best, gather_data
from lorafit.cli.console import console, printable, show_table, show_warning
from lorafit.config.yaml_text import parse_yaml
from lorafit.errors import InputError
from lorafit.runs.comparison import EvalResult, table, verdicts

if TYPE_CHECKING:
    from lorafit.api.evaluate import EvalRequest, Evaluation

ANSWERS, CHANGES, SHOWN_CHARACTERS, SHOWN_MATRICES = 3, 2, 400, 5
MARKS = ("config.yaml", "sweep.json", "checkpoint.json", "adapter_config.json")  # a target's folder has one

WORDS = "Runs, checkpoints, sweeps or adapters, then settings such as eval.samples=8."
DATA = "Rows to score. [default: those that the first run held out]"
REWARD = "Score answers by exact_match, json, f1, gsm8k, math or file.py:function. Repeat it for a sum."
OUTPUT = "Write answers.jsonl and report.html here."
HOW_MANY = (
    f"How many fixed and broken rows to show. [default: {CHANGES}] Without a reward, after SFT, how many rows to "
    f"answer with both models. [default: {ANSWERS}, and with --json 0]"
)


def evaluate(
    words: Annotated[list[str], typer.Argument(metavar="TARGET... [KEY=VALUE]...", help=WORDS)],
    data: Annotated[list[str] | None, typer.Option(help=DATA)] = None,
    reward: Annotated[list[str] | None, typer.Option(help=REWARD)] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also give the scores for each of its values.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help=OUTPUT)] = None,
    answers: Annotated[int | None, typer.Option(min=0, help=HOW_MANY)] = None,
    best: Best = False,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. [default: this node's GPUs]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Say whether adapters are better than their base and each other: by a reward, or as they were trained."""
    from lorafit.api.evaluate import EvalRequest  # imports torch

    if as_json:
        logging.getLogger("lorafit").setLevel(logging.WARNING)  # notices would go to stdout
    folders = [word for word in words if not SETTING.match(word) and any(Path(word, mark).is_file() for mark in MARKS)]
    paths, rest = gather_data(data, [word for word in words if word not in folders], "eval")
    overrides = [word for word in rest if SETTING.match(word) and not (len(word) < 255 and Path(word).is_dir())]
    targets = [word for word in words if word in folders or (word in rest and word not in overrides)]
    if files := [target for target in targets if Path(target).is_file()]:
        raise InputError(f"{files[0]} is a file, and a target is a folder. Rows to score go after --data.")
    rewards = [parse_yaml(each, "--reward") if each.lstrip().startswith("{") else each for each in reward or ()]
    changes = CHANGES if answers is None else answers
    evaluate_and_show(
        EvalRequest(targets, overrides, paths, rewards, by, output, best, nproc, changes), answers, as_json
    )


def evaluate_and_show(request: "EvalRequest", answers: int | None, as_json: bool = False) -> EvalResult:
    """`lorafit.evaluate` shares this with the command."""
    from lorafit.api.eval_setup import open_evaluation  # imports torch

    with open_evaluation(request) as evaluation:
        targets = [model for model in evaluation.models if model.is_target]
        may_answer = evaluation.prompts or (len(targets) == 1 and evaluation.config.task == "sft")
        if answers and not may_answer:
            raise InputError(
                "--answers: without --reward, it is for one run of SFT. `lorafit chat --compare` answers after any."
            )
        result = evaluation.run()
        if answers is None:
            answers = ANSWERS if may_answer and not as_json else 0
        if as_json:
            shown = {"answers": _spread_answers(evaluation, answers)} if answers else {}
            console.print(json.dumps(as_record(evaluation, result) | shown))
            return result
        _show(result, request.by)
        for each in _spread_answers(evaluation, answers) if answers and not evaluation.prompts else ():
            console.print()
            _show_texts({label.capitalize(): text for label, text in each.items()})
    return result


def as_record(evaluation: "Evaluation", result: EvalResult) -> dict[str, Any]:
    """The first keys compare the last target with its base, or with the reference of its loss."""
    last = result[next(model.name for model in reversed(evaluation.models) if model.is_target)]
    has_reference = evaluation.task_rows and evaluation.config.has_reference
    comparison = result.comparison(last.name, (has_reference and last.parent) or last.base or "")
    parts = {value: part.model_dump(mode="json", include={"rows", "models"}) for value, part in result.by.items()}
    record = {"step": last.step} | comparison.model_dump(exclude_defaults=True)
    return record | result.model_dump(mode="json", include={"models"}) | ({"by": parts} if parts else {})


def _spread_answers(evaluation: "Evaluation", count: int) -> list[dict[str, Any]]:
    """The last target's answers beside its base's, to rows that are spread evenly over the set."""
    from lorafit.api.chat import held_out_answers

    last = next(model for model in reversed(evaluation.models) if model.is_target)
    if evaluation.prompts and last.base:
        return evaluation.answers.spread(last.name, last.base.name, count, len(evaluation.prompts))
    held_out = evaluation.task_rows[last].eval
    assert held_out is not None
    try:
        return list(map(asdict, held_out_answers(held_out, last.trained, count)))
    except InputError as error:  # The scores are right without them.
        show_warning(f"No answers are shown. {error}")
        return []


def _show(result: EvalResult, by: str | None) -> None:
    for change in result.changes:
        console.print(
            printable(f"\n{change.kind.capitalize()} by {change.model}, since {change.against}"), style="bold"
        )
        prompt = "".join(f"({name}) " for name in change.image_names) + change.prompt
        _show_texts({"Prompt": prompt, "Before": change.before, "After": change.after, "Wanted": change.wanted})
    # A sweep has too many matrices to read here. The page has them all.
    for model in [each for each in result.models if each.confusion][-SHOWN_MATRICES:]:
        assert model.confusion is not None
        if not any(counts[label] for counts in model.confusion.values() for label in model.confusion):
            continue  # None of its answers is one of the references.
        console.print(printable(f"\nWhat {model.name} answered, for each reference:"))
        given = list(next(iter(model.confusion.values())))
        show_table(["", *given], ([wanted, *map(str, counts.values())] for wanted, counts in model.confusion.items()))
    for value, part in result.by.items():
        console.print(printable(f"\n{by} = {value} ({part.rows[part.metric]:,} rows)"))
        show_table(*table(part, with_parts=False))
    console.print("\nAll rows" * bool(result.by))
    show_table(*table(result))
    steps = [f"{model.name} is step {model.step}" for model in result.models if model.step is not None]
    notes = [f"{result.rows[result.metric]:,} rows", "± one standard error", "* beyond noise", *steps]
    console.print(printable("\n".join(["; ".join(notes) + ".\n", *verdicts(result)])))
    if result.output:
        console.print(
            printable(f"\nThe answers are in {result.output / 'answers.jsonl'} and {result.output / 'report.html'}")
        )


def _show_texts(texts: dict[str, str | None]) -> None:
    for label, text in texts.items():
        if text is None:
            continue
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} … {text[-SHOWN_CHARACTERS // 2 :]}"
        console.print(f"{label + ':':9}", style="bold", end="")
        console.print(printable(text.strip()).replace("\n", "\n" + " " * 9))
