"""The recipe's `data` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from lorafit.config.paths import ExistingPath, PathOrHubId
from lorafit.config.section import FOLLOWS_DATA, Section

ColumnName = Literal[
    "messages", "prompt", "question", "instruction", "input", "completion", "answer", "output",
    "reasoning", "system", "tools", "chat_template_kwargs", "text", "input_ids", "labels", "chosen", "rejected",
    "label", "rating", "image", "images",
]  # fmt: skip

NO_DATA = "none"  # stands for `data.train` where a recipe is needed and there are no rows


class Source(Section):
    path: PathOrHubId
    """A file, folder, glob or hub id."""
    config: str | None = None
    """Which of a hub data set's configs."""
    split: str | None = None
    """Which split of a hub data set or a folder, or which sheet of a workbook; by default the training or the held-out
    one, as the key says."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    weight: float | None = Field(None, gt=0)
    """Its share of a mixture's examples, relative to the other weights."""
    columns: dict[ColumnName, str] | None = None
    """Takes the place of `data.columns` for these rows."""


Sources = PathOrHubId | Source | list[PathOrHubId | Source]


class DataConfig(Section):
    train: Sources
    """The training rows: a file, folder, glob or hub id; `{path, config, split, revision, weight, columns}`; or a
    list of those."""
    eval: Sources | None = None
    """Held-out rows, named in the same way."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """Hold out this share of the training rows, in place of `eval`. They are the same rows at every seed."""
    deduplicate_eval: bool = True
    """Keep held-out rows out of training: their copies, and rows that a `split` column or a glob's file names mark as
    held out. With false, a score may count rows that were trained on."""
    columns: dict[ColumnName, str] = Field(default_factory=dict)
    """Your column for each of ours, such as `{prompt: ticket, completion: reply}`. `a.b` reaches into an object."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns to treat as absent: they are not read, and no warning names them."""
    csv_quoting: Literal["auto", "standard", "none"] = "auto"
    """Whether quotes in CSV and TSV files wrap a cell (`standard`) or are text (`none`). `auto` reads CSV as standard,
    and tries both on TSV."""
    csv_verbatim: bool = False
    """Keep the spaces around a one-line cell and Windows line ends inside a cell, and read `#N/A` as text."""
    image_folder: ExistingPath | None = None
    """Where the relative paths of images start. By default that is the folder of the file that names them."""
    image_urls: bool = False
    """Fetch the images that rows name by an http or https URL."""
    images: bool = Field(False, json_schema_extra=FOLLOWS_DATA)
    """Plan memory for the vision tower, and start vLLM with it. `auto` does so if the rows have images, or if tools or
    an environment could show the model some."""
    max_length: int = Field(2048, ge=2, json_schema_extra=FOLLOWS_DATA)
    """Most tokens in one example. `auto` grows from 2048 to hold the rows, up to the model's context."""
    truncate: bool | Literal["auto"] = "auto"
    """Cut a longer example at `max_length`, even in mid-reply. With false it ends at a whole turn or is left out, and
    text is split. `auto` cuts only at a length that you state."""
    split_text: bool = False
    """Split a long `text` row into several examples, as a document is, where otherwise it is cut."""
    split_turns: bool = False
    """Make an example of each assistant turn. By default, only turns that the template rewrites get their own."""
    special_tokens_as_text: bool | Literal["auto"] = "auto"
    """Which special tokens stay text inside a message or a document: those that open and close turns (`auto`), all
    (`true`) or none (`false`)."""
    allow_omissions: bool = False
    """Train on a row though the chat template leaves out part of it, such as a system message, and count it."""
    allow_unused_columns: bool = False
    """Train on a row without a column that may change its meaning, such as `choices`, `image` or a rating. A warning
    names the column."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be used, where otherwise they stop the run."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    packing: bool = True
    """Put several examples in one micro-batch."""

    @property
    def cuts_rows(self) -> bool:
        """`truncate`, with its `auto` decided."""
        return self.states("max_length") if self.truncate == "auto" else self.truncate

    def sources(self, key: Literal["train", "eval"]) -> list[Source]:
        """The entries of `train` or `eval`, spelled out."""
        value = getattr(self, key)
        entries = [] if value is None else value if isinstance(value, list) else [value]
        return [entry if isinstance(entry, Source) else Source(path=entry) for entry in entries]

    def columns_of(self, source: Source) -> dict[str, str]:
        columns = self.columns if source.columns is None else source.columns
        return {str(ours): theirs for ours, theirs in columns.items()}

    def problems(self) -> Iterator[str]:
        weights = [source.weight for source in self.sources("train")]
        if not weights:
            yield "data.train: is an empty list; name a file, folder or hub id"
        if any(weights) and not all(weights):
            yield "data.train: give every source a weight, or none of them"
        if len(weights) == 1 and weights[0]:
            yield "data.train: a weight has no effect on a single source; remove it"
        if any(source.weight for source in self.sources("eval")):
            yield "data.eval: a weight has no effect, since each held-out row counts once; remove it"
        if self.eval and self.eval_fraction:
            yield "data.eval_fraction: has no effect beside data.eval; remove one of them"
