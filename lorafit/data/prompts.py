"""The prompts that a run samples from, and held-out rows of any task as prompts.

A reference answer goes to the rewards, never to the model.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

from lorafit.config.data import DataConfig
from lorafit.config.schema import Config
from lorafit.data.chat.conversation import Conversation, read_conversation, with_settings
from lorafit.data.chat.images import text_of, with_images
from lorafit.data.chat.messages import Message, is_reply, read_messages
from lorafit.data.chat.omissions import accepted_omissions, unread_settings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import Tools, UnfitTemplate
from lorafit.data.columns import CAPTIONS, NAMES, Columns
from lorafit.data.dataset import Dataset, Splits, load_held_out, load_splits
from lorafit.data.images import ImageReader
from lorafit.data.labels import label_column, rated_bad, read_label
from lorafit.data.preferences import REJECTED_IMAGES, read_sides
from lorafit.data.row import BadRow, fold, with_nulls
from lorafit.data.store import Encoded, TokenRecord
from lorafit.data.tokens import Tokens, images_in
from lorafit.errors import InputError

REFERENCES = ("answer", "ground_truth", "reward_model.ground_truth", *NAMES["completion"])
NO_REFERENCE = "not answered, as the reward needs a reference and a bad reply is none"
REWARD_ARGUMENTS = ("prompt", "completion")


@dataclass(frozen=True)
class Prompt:
    text: str  # the last thing that the user said
    tokens: list[int]  # the whole conversation, up to where the assistant begins to write; as Tokens, with its images
    columns: dict[str, Any]  # for rewards; the reference, wherever the row has it, is `answer`
    conversation: Conversation  # what the tokens say
    reference_tokens: int = 0  # the length of a held-out row's own reply, with its reasoning


def load_prompts(config: Config, renderer: Renderer, tools: Tools | None = None) -> Splits[Prompt]:
    """Every prompt offers `tools`, if there are any. Raises InputError for bad rows, by file and line."""
    if config.data.split_turns:
        raise InputError("data.split_turns: has no effect on GRPO; remove it")
    encoder = _PromptEncoder.of(config, renderer, config.data.max_length - config.rollout.max_new_tokens, tools)
    return load_splits(config.data, encoder, renderer, ["grpo", *encoder.identity()], encoder.decode)


def load_held_out_prompts(
    config: Config, renderer: Renderer, tools: Tools | None, like: Dataset[Any] | None, needs_reference: bool
) -> Dataset[Prompt]:
    """Reads the rows of `data.eval`, or those of the task's own held-out set `like`, whatever shape they have."""
    encoder = _HeldOutEncoder.of(config, renderer, config.data.max_length - 1, tools)
    encoder = replace(encoder, has_labels=config.task == "kto", needs_reference=needs_reference)
    settings = ["eval", encoder.has_labels, needs_reference, *encoder.identity()]
    prompts = load_held_out(config.data, encoder, renderer, settings, encoder.decode, like)
    # Several pairs or labels often share a prompt. Counting its one answer several times would shrink the errors.
    return prompts.distinct() if config.has_reference else prompts


def served_by(prompt: Prompt, renderer: Renderer, data: DataConfig) -> Prompt:
    """Returns the prompt in another model's template and tokens."""
    if images_in(prompt.tokens) and renderer.image_refusal:
        raise InputError(f"The rows have images, and {renderer.image_refusal}.")
    try:
        served = renderer.prompt(prompt.conversation, data.special_tokens_as_text)
        accepted_omissions(served.omitted, data.allow_omissions, renderer.template)
    except BadRow as error:
        raise InputError(f"{prompt.text[:60]!r}: {error}") from None
    return replace(prompt, tokens=served.as_tokens())


def render_prompt(renderer: Renderer, messages: Sequence[Message], tools: Sequence[Any] | None) -> Tokens:
    """Implements `Engine.prompt`."""
    try:
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise BadRow("messages: give a list, such as [{'role': 'user', 'content': 'Hello'}]")
        fields = {"messages": list(messages), "tools": list(tools) if isinstance(tools, tuple) else tools}
        row = Columns(fields, {}, reader=ImageReader(refusal=renderer.image_refusal))
        conversation = read_conversation(row, "messages")
        served = renderer.prompt(replace(conversation, messages=with_images(row, conversation.messages)))
        if served.omitted:
            raise UnfitTemplate(f"leaves out {served.omitted[0]}")
    except BadRow as error:
        raise InputError(str(error)) from None
    return served.as_tokens()


def column_names(prompts: Iterable[Prompt]) -> set[str]:
    """Returns the columns that every row offers to a reward."""
    return reduce(set.intersection, (set(prompt.columns) for prompt in prompts))


@dataclass(frozen=True)
class _PromptEncoder:
    LIMIT = "data.max_length - rollout.max_new_tokens"

    renderer: Renderer
    data: DataConfig
    room: int
    tools: Tools
    needs_prompt: bool  # otherwise an environment's `reset` may write all of it
    is_interactive: bool  # an episode renders its messages again after each turn, so a formatted prompt counts as turns

    @classmethod
    def of(cls, config: Config, renderer: Renderer, room: int, tools: Tools | None) -> Self:
        return cls(renderer, config.data, room, tools or [], not config.grpo.environment, config.grpo.is_interactive)

    def identity(self) -> list[Any]:
        reading = [self.data.special_tokens_as_text, self.data.allow_omissions]
        return [self.room, self.renderer.identity(), *reading, self.tools, self.needs_prompt, self.is_interactive]

    def __call__(self, row: Columns) -> Encoded:
        if self.needs_prompt or row.name("prompt") or row.name("messages"):
            shape = row.shape(("prompt", "messages") if "prompt" in row.values else ("messages", "prompt"))
            conversation, column = read_conversation(row, shape), row.name(shape) or shape
        else:
            conversation, column = with_settings(row, [{"role": "user", "content": ""}]), "prompt"
        asked, worked = _split_off_answer(with_images(row, conversation.messages))
        offered = replace(conversation, messages=asked, tools=self.tools or conversation.tools)
        offered = replace(offered, written="") if self.is_interactive else offered
        tokens, is_target, _, omitted, images = self.renderer.prompt(offered, self.data.special_tokens_as_text)
        notes = accepted_omissions(omitted, self.data.allow_omissions, self.renderer.template)
        notes += [*unread_settings(self.renderer.template, offered), *self.renderer.image_notes(images)]
        if len(tokens) > self.room:
            event = f"dropped, as the prompt is longer than {self.LIMIT} = {self.room}"
            return Encoded([], [len(tokens)], [event], is_too_long=True)
        if conversation.tools not in ([], offered.tools):
            notes.append("the row's own tools are left out, as the model is offered those that the run can call")
        text = next(text_of(message) for message in reversed(asked) if message["role"] == "user")
        columns, replies = _reward_columns(row, column, worked)
        if replies and "tool_calls" in replies[0] and not self.is_interactive:  # the model is to make the same calls
            columns.setdefault("tool_calls", [call["function"] for call in replies[0]["tool_calls"]])
        extra = json.dumps([text, dict(sorted(columns.items()))], default=str)
        own_tools, length = [] if self.tools else conversation.tools, self._reference_tokens(columns, replies)
        restated = json.dumps([asked, own_tools, conversation.variables, length], default=str)
        identity = b"" if self.needs_prompt else extra.encode()  # an environment makes its task from the columns
        record = TokenRecord(tokens, is_target, extra.encode(), restated.encode(), identity, images)
        return Encoded([record], [len(tokens)], notes)

    def decode(self, record: TokenRecord) -> Prompt:
        (text, columns), (messages, tools, variables, length) = json.loads(record.extra), json.loads(record.restated)
        images = (span.image for span in record.images)
        for message in (message for message in messages if "images" in message):
            message["images"] = [next(images) for _ in message["images"]]
        conversation = Conversation(messages, self.tools or tools, variables)
        return Prompt(text, Tokens(record.tokens, record.images), columns, conversation, length)

    def _reference_tokens(self, columns: dict[str, Any], replies: list[Message]) -> int:
        """A run that samples has its own limit, so its rows are spared the counting."""
        return 0


@dataclass(frozen=True)
class _HeldOutEncoder(_PromptEncoder):
    """A pair's reference is its chosen reply. A reply that is labelled as bad is no reference."""

    LIMIT = "data.max_length - 1"

    has_labels: bool = False
    needs_reference: bool = True  # otherwise a bad reply's prompt is answered too

    def __call__(self, row: Columns) -> Encoded:
        if row.name("rejected") or row.values.get(REJECTED_IMAGES):
            chosen = read_sides(row)[0]
            rest = {name: value for name, value in row.pass_on().items() if fold(name) not in row.used}
            return super().__call__(Columns(rest | chosen, {}, reader=row.reader))
        encoded = super().__call__(row)
        if self.has_labels and label_column(row):
            is_bad = not read_label(row)
        else:
            has_reply = row.name("completion", ["completion"]) or row.name("messages")
            is_bad = bool(has_reply and rated_bad(row, strict=not self.data.allow_unused_columns))
        if not is_bad:
            return encoded
        if self.needs_reference:
            return Encoded(events=[NO_REFERENCE])
        return replace(encoded, records=list(map(_without_reference, encoded.records)))

    def _reference_tokens(self, columns: dict[str, Any], replies: list[Message]) -> int:
        reasoning = [reply.get("reasoning_content") for reply in replies] + list(map(columns.get, NAMES["reasoning"]))
        parts = [*reasoning, columns.get("tool_calls"), columns.get("answer")]
        return len(self.renderer.text("".join(str(part) for part in parts if part) or " ")[0])


def _without_reference(record: TokenRecord) -> TokenRecord:
    text, columns = json.loads(record.extra)
    kept = {name: value for name, value in columns.items() if name not in ("answer", "tool_calls")}
    return record._replace(extra=json.dumps([text, kept]).encode())


def _split_off_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Everything after the user's last turn is a worked answer, including tool calls and their results."""
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise BadRow("there is no user message to answer")
    last_asked = max(index for index, role in enumerate(roles) if role == "user")
    end = [*roles, "assistant"].index("assistant", last_asked)
    return messages[:end], messages[end:]


def _reward_columns(row: Columns, prompt_column: str, worked: list[Message]) -> tuple[dict[str, Any], list[Message]]:
    """Returns what rewards get, and the row's own replies.

    A column is offered as it is written and in lower case, so `Level` reaches `def score(level, **_)`.
    """
    hidden = {*REWARD_ARGUMENTS, fold(prompt_column)}
    offered = {key: value for key, value in row.pass_on().items() if fold(key) not in hidden}
    columns = {name: value for key, value in offered.items() for name in (key.strip(), fold(key))}
    names = (
        [row.mapped["completion"]] if "completion" in row.mapped else [*REFERENCES, *CAPTIONS * row.is_image_alone()]
    )
    answer = next((value for value in list(map(row.at, names)) if value is not None), None)
    if isinstance(answer, list) and answer and all(isinstance(each, dict) and "role" in each for each in answer):
        answer, worked = None, read_messages(answer, "the reply")
    replies = list(filter(is_reply, worked))
    if answer is None and replies:
        answer = replies[-1]["content"]
    return columns if answer is None else columns | {"answer": with_nulls(answer)}, replies
