"""`lorafit inspect-data`."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any

import typer
from rich.text import Text

from lorafit.api.rows import RowReader
from lorafit.cli.arguments import Data, Model, gather_data, one_recipe
from lorafit.cli.console import console, printable, show_warning
from lorafit.cli.plan_table import show_choices
from lorafit.config.load import load_config
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset
from lorafit.data.preferences import Rated, count_labels
from lorafit.data.statistics import length_histogram, packing_summary
from lorafit.data.tokens import Tokens

BAR_WIDTH = 40


def inspect_data(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...")] = None,
    model: Model = None,
    data: Data = None,
    examples: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 3,
) -> None:
    """Show the data as the model will see it: trained tokens, lengths, what is cut or dropped, and packing."""
    paths, words = gather_data(data, words)
    config = load_config(*one_recipe(words), {"model.path": model, "data.train": paths})

    read = RowReader().read(config)
    config, splits = read.settled(config), read.splits
    tokenizer = splits.renderer.tokenizer
    for number, row in enumerate(splits.train[:examples], 1):
        parts = {f"Example {number}": row}
        if config.task == "dpo":
            parts = {f"Pair {number}, chosen": row.chosen, f"Pair {number}, rejected": row.rejected}
        elif isinstance(row, Rated):
            parts = {f"Example {number}, {'desirable' if row.desirable else 'undesirable'}": row.datum}
        for title, example in parts.items():
            console.print(f"{title}: {len(example.tokens):,} tokens", style="bold")
            console.print((_prompt_text if config.samples else _sft_text)(example, tokenizer))
            console.print()
    if examples and not config.samples:
        console.print("Trained tokens are green, and between [[ and ]].\n")
    if pieces := sum(store.split_pieces for store in splits.train.stores):
        console.print(f"Texts longer than data.max_length are split into {pieces:,} examples, with no token lost.\n")
    noun = "side of a pair" if config.task == "dpo" else "training row, or a piece of one" if pieces else "training row"
    _show_lengths(splits.train, noun)
    for key, rows in {"train": splits.train, "eval": splits.eval}.items():
        if rows is not None:
            _show_counts(key, rows, "pairs" if config.task == "dpo" else "examples")
    if splits.train.has_images:
        settings = splits.renderer.prompting.image_kwargs
        changes = f"its own settings but for {json.dumps(settings)}" if settings else "its own settings"
        console.print(printable(f"Images: the processor bounds their size, with {changes} (model.image_kwargs)."))
    if not config.samples:
        _show_packing(config, splits.train)
    show_choices(read.choices)


def _sft_text(example: Any, tokenizer: Any) -> Text:
    return _marked_text(Tokens(example.tokens, example.images), example.is_target, tokenizer)


def _prompt_text(prompt: Any, tokenizer: Any) -> Text:
    columns = "".join(f"\nFor rewards, {name}: {value!r:.200}" for name, value in prompt.columns.items())
    return _marked_text(Tokens(prompt.tokens), [False] * len(prompt.tokens), tokenizer).append(printable(columns))


def _marked_text(tokens: Tokens, targets: Sequence[bool], tokenizer: Any) -> Text:
    """A few words stand for all of an image's tokens."""
    text, start = Text(), 0
    for span in (*tokens.images, None):
        own = slice(start, span.start if span else None)
        for is_target, run in groupby(zip(targets[own], tokens[own], strict=True), key=lambda pair: pair[0]):
            ids = [token for _, token in run]
            piece = printable(tokenizer.decode(ids)) if tokenizer else "".join(f" {token}" for token in ids)
            text.append(f"[[{piece}]]" if is_target else piece, style="green" if is_target else "dim")
        if span:
            image, start = span.image, span.stop
            text.append(
                printable(f"({image.name}, {image.width}x{image.height}, {span.length:,} tokens)"), style="cyan"
            )
    return text


def _show_lengths(rows: Dataset[Any], noun: str) -> None:
    bins = length_histogram(rows)
    console.print(f"Tokens in a {noun}, before any is cut or dropped", style="bold")
    most = max(count for _, _, count in bins)
    for low, high, count in bins:
        console.print(f"{low:>9,} - {high:<9,} {count:>9,} {'#' * -(-count * BAR_WIDTH // most)}")
    console.print()


def _show_counts(key: str, rows: Dataset[Any], noun: str) -> None:
    lengths = rows.lengths
    if isinstance(rows[0], Rated):
        noun += " ({:,} desirable, {:,} undesirable)".format(*count_labels(rows))
    console.print(
        f"data.{key}: {len(rows):,} {noun} and {lengths.sum():,} tokens; "
        f"{lengths.mean():,.0f} on average and {rows.longest:,} at most"
        + ("" if rows.notes else "; nothing is cut or dropped")
    )
    for note in rows.notes:
        show_warning(note)


def _show_packing(config: Config, rows: Dataset[Any]) -> None:
    summary = packing_summary(config, rows)
    console.print(
        f"Packing on one rank: a batch of {config.train.batch_size} fills {summary.packs_per_batch:.1f} micro-batches "
        f"of {summary.budget:,} tokens to {summary.fill:.0%}. Padded to its longest example, it would be "
        f"{summary.padded_fill:.0%} real tokens."
    )
    if not config.train.share_prefixes:
        console.print("Shared prefixes: off (train.share_prefixes).")
    elif summary.sharing > 1:
        console.print(f"Shared prefixes save {1 - 1 / summary.sharing:.0%} of a step's tokens (train.share_prefixes).")
    else:
        console.print("Shared prefixes save nothing on these examples (train.share_prefixes).")
