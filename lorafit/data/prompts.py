"""The prompts of a GRPO run. A reference answer goes to the rewards, never to the model."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from lorafit.config.data import DataConfig
from lorafit.config.schema import Config
from lorafit.data.chat.conversation import Conversation, read_conversation, with_settings
from lorafit.data.chat.messages import Message, is_reply
from lorafit.data.chat.omissions import accepted_omissions, unread_settings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import Tools, UnfitTemplate
from lorafit.data.columns import NAMES, Columns
from lorafit.data.dataset import Splits, load_splits
from lorafit.data.row import BadRow, fold, with_nulls
from lorafit.data.store import Encoded, TokenRecord
from lorafit.errors import InputError

REFERENCES = ("answer", "ground_truth", "reward_model.ground_truth", *NAMES["completion"])
REWARD_ARGUMENTS = ("prompt", "completion")


@dataclass(frozen=True)
class Prompt:
    text: str  # the last thing that the user said
    tokens: list[int]  # the whole conversation, up to where the assistant begins to write
    columns: dict[str, Any]  # for rewards; the reference, wherever the row has it, is `answer`
    conversation: Conversation  # what the tokens say


def load_prompts(config: Config, renderer: Renderer, tools: Tools | None = None) -> Splits[Prompt]:
    """Every prompt offers `tools`, if there are any. Raises InputError for bad rows, by file and line."""
    if config.data.split_turns:
        raise InputError("data.split_turns: has no effect on GRPO; remove it")
    data, grpo, room = config.data, config.grpo, config.data.max_length - config.rollout.max_new_tokens
    encoder = _PromptEncoder(renderer, data, room, tools or [], not grpo.environment, grpo.is_interactive)
    settings = ["grpo", room, renderer.identity(), data.special_tokens_as_text, data.allow_omissions]
    settings += [encoder.tools, encoder.needs_prompt, encoder.is_interactive]
    return load_splits(data, encoder, renderer, settings, encoder.decode)


def render_prompt(renderer: Renderer, messages: Sequence[Message], tools: Sequence[Any] | None) -> list[int]:
    """Implements `Engine.prompt`."""
    try:
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise BadRow("messages: give a list, such as [{'role': 'user', 'content': 'Hello'}]")
        row = Columns({"messages": list(messages), "tools": list(tools) if isinstance(tools, tuple) else tools}, {})
        served = renderer.prompt(read_conversation(row, "messages"))
        if served.omitted:
            raise UnfitTemplate(f"leaves out {served.omitted[0]}")
    except BadRow as error:
        raise InputError(str(error)) from None
    return served.tokens.tolist()


def column_names(prompts: Iterable[Prompt]) -> set[str]:
    """Returns the columns that every row offers to a reward."""
    return reduce(set.intersection, (set(prompt.columns) for prompt in prompts))


@dataclass(frozen=True)
class _PromptEncoder:
    renderer: Renderer
    data: DataConfig
    room: int
    tools: Tools
    needs_prompt: bool  # otherwise an environment's `reset` may write all of it
    is_interactive: bool  # an episode renders its messages again after each turn, so a formatted prompt counts as turns

    def __call__(self, row: Columns) -> Encoded:
        if self.needs_prompt or row.name("prompt") or row.name("messages"):
            shape = row.shape(("prompt", "messages") if "prompt" in row.values else ("messages", "prompt"))
            conversation, column = read_conversation(row, shape), row.name(shape) or shape
        else:
            conversation, column = with_settings(row, [{"role": "user", "content": ""}]), "prompt"
        asked, worked = _split_off_answer(conversation.messages)
        offered = replace(conversation, messages=asked, tools=self.tools or conversation.tools)
        offered = replace(offered, written="") if self.is_interactive else offered
        tokens, is_target, _, omitted = self.renderer.prompt(offered, self.data.special_tokens_as_text)
        notes = accepted_omissions(omitted, self.data.allow_omissions, self.renderer.template)
        notes += unread_settings(self.renderer.template, offered)
        if len(tokens) > self.room:
            event = f"dropped, as the prompt is longer than data.max_length - rollout.max_new_tokens = {self.room}"
            return Encoded([], [len(tokens)], [event], is_too_long=True)
        if conversation.tools not in ([], offered.tools):
            notes.append("the row's own tools are left out, as the model is offered those that the run can call")
        text = next(message["content"] for message in reversed(asked) if message["role"] == "user")
        extra = json.dumps([text, dict(sorted(_reward_columns(row, column, worked).items()))], default=str)
        restated = json.dumps([asked, [] if self.tools else conversation.tools, conversation.variables], default=str)
        identity = b"" if self.needs_prompt else extra.encode()  # an environment makes its task from the columns
        record = TokenRecord(tokens, is_target, extra.encode(), restated.encode(), identity)
        return Encoded([record], [len(tokens)], notes)

    def decode(self, record: TokenRecord) -> Prompt:
        (text, columns), (messages, tools, variables) = json.loads(record.extra), json.loads(record.restated)
        return Prompt(text, record.tokens.tolist(), columns, Conversation(messages, self.tools or tools, variables))


def _split_off_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Everything after the user's last turn is a worked answer, including tool calls and their results."""
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise BadRow("there is no user message to answer")
    last_asked = max(index for index, role in enumerate(roles) if role == "user")
    end = [*roles, "assistant"].index("assistant", last_asked)
    return messages[:end], messages[end:]


def _reward_columns(row: Columns, prompt_column: str, worked: list[Message]) -> dict[str, Any]:
    """A column is offered as it is written and in lower case, so `Level` reaches `def score(level, **_)`."""
    hidden = {*REWARD_ARGUMENTS, fold(prompt_column)}
    offered = {key: value for key, value in row.pass_on().items() if fold(key) not in hidden}
    columns = {name: value for key, value in offered.items() for name in (key.strip(), fold(key))}
    names = [row.mapped["completion"]] if "completion" in row.mapped else REFERENCES
    references = [*map(row.at, names), *(message["content"] for message in reversed(worked) if is_reply(message))]
    answer = next((reference for reference in references if reference is not None), None)
    return columns if answer is None else columns | {"answer": with_nulls(answer)}
