"""The keywords with which a reward is called: lorafit's own, TRL's or verl's."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from lorafit.config.reward import Reward
from lorafit.data.chat.messages import Message, is_reply
from lorafit.rl.reward_function import Keywords, MetricLog, Signature, log_extra


@dataclass(frozen=True)
class Attempt:
    columns: dict[str, Any]  # the row's
    asked: list[Message]  # the prompt's messages
    replies: list[Message]  # all that followed: the model's turns, and the tools' and the user's between them
    completion: str  # the last thing that the model wrote
    completion_ids: list[int]  # what it sampled, in all its turns
    response_ids: list[int]  # those, and what it read between its turns
    response: str  # their text without special tokens, as verl decodes it
    group: int = 0  # the same for the attempts at one prompt
    truncated: bool = False  # the last turn was cut off, or called a tool and got no answer
    starts_in_reasoning: bool = False  # the chat template opened the reasoning, so `completion` begins inside it
    environment_reward: float | None = None
    environment: dict[str, Any] | None = None  # its attributes at the end, if a reward asks for them

    @property
    def prompt(self) -> str:
        return next(message["content"] for message in reversed(self.asked) if message["role"] == "user")


# Given only to a function that names them: one that takes `**kwargs` may store or pass on all that it gets.
ON_REQUEST = ("messages", "completion_ids", "truncated")
TRL_ONLY = ("trainer_state", "log_metric", "log_extra", "environments")
USE_TRL = "If it was written for TRL, add `style: trl` beside its name."
DROP_TRL = "`style: trl` gives each completion as a list of messages; if the function takes text, remove the style."
USE_GET_REWARD = (
    "A function with a parameter `environments` gets copies of their numbers, texts, lists and dicts. "
    "For anything else, give the environment a `get_reward` method."
)


@dataclass(frozen=True)
class TrainerState:
    """The part of TRL's `trainer_state` by which a reward can follow a schedule."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class Style:
    """lorafit's own."""

    reward: Reward
    signature: Signature

    may_abstain = False

    @property
    def is_batch(self) -> bool:
        return "completions" in self.signature.named

    @property
    def reads_environments(self) -> bool:
        return False

    def offered(self, columns: Collection[str]) -> list[str]:
        """The keywords that it can count on, if every row has these columns."""
        return [*(["prompts", "completions"] if self.is_batch else ["prompt", "completion"]), *sorted(columns)]

    def rows(self, attempts: Sequence[Attempt]) -> list[Keywords]:
        """Each attempt's keywords. In a batch, a column that only some rows have is None in the others."""
        rows = [self._requested(attempt) | self._row(attempt) for attempt in attempts]
        absent = dict.fromkeys(name for row in rows for name in row) if self.is_batch else {}
        return [absent | row for row in rows]

    def keywords(self, row: Keywords) -> Keywords:
        return self.signature.select(row | self.reward.args)

    def batch_keywords(self, rows: Sequence[Keywords], state: TrainerState) -> Keywords:
        return self.keywords(self._batch({name: [row[name] for row in rows] for name in rows[0]}, state))

    def problems(self, columns: Collection[str]) -> Iterator[str]:
        name, args, offered = self.reward.name, self.reward.args, self.offered(columns)
        if missing := sorted(self.signature.required - {*offered, *ON_REQUEST, *args}):
            is_trls = missing[0] in (*TRL_ONLY, "prompts")
            advice = USE_TRL if is_trls else "Give every row that column, or give a value in the reward's args."
            yield f"{name} needs `{missing[0]}`, but it is called with the keywords {', '.join(offered)}. {advice}"
        if (hidden := self.shadowed(columns)) and not self._sees_completion(hidden):
            yield (
                f"{name} would get the data's column `{hidden[0]}`, and nothing that was sampled. "
                f"Set data.ignore_columns=[{hidden[0]}], or give it a parameter `completion`."
            )
        if unused := sorted(args.keys() - self.signature.select(args).keys()):
            yield f"{name} has no parameter `{unused[0]}`. Remove it from the reward's args."

    def shadowed(self, columns: Collection[str]) -> list[str]:
        """What the function asks for, and gets from a column of that name and not from the attempt."""
        if self.reward.is_built_in:
            return []
        return sorted(self.signature.named.intersection(ON_REQUEST, self.offered(columns)) - self.reward.args.keys())

    def advice(self, failure: str) -> str | None:
        """For a failure that another style would explain."""
        if self.is_batch:  # it took text for messages, looked for one of TRL's keywords, or abstained
            missed = "|".join((*TRL_ONLY, "completion_ids"))
            signs = rf"string ind|'str' object has no attribute 'get'|KeyError: '({missed})'|^returned None"
            return USE_TRL if re.search(signs, failure) else None
        took_one_for_all = re.match("raised TypeError|returned a list", failure)
        return USE_TRL if took_one_for_all and self.signature.required == {"completion_ids"} else None

    def _sees_completion(self, hidden: Collection[str]) -> bool:
        sampled = {"completion", "completions", *ON_REQUEST}.difference(hidden)
        return self.signature.takes_any or not self.signature.named.isdisjoint(sampled)

    def _requested(self, attempt: Attempt) -> Keywords:
        values = {
            "messages": attempt.asked + attempt.replies,
            "completion_ids": attempt.completion_ids,
            "truncated": attempt.truncated,
        }
        return {name: value for name, value in values.items() if name in self.signature.named}

    def _row(self, attempt: Attempt) -> Keywords:
        columns = attempt.columns
        if self.reward.is_built_in:  # no column may stand in for what was sampled
            columns = {name: columns.get(name) for name in ("answer", "pattern")}
        opened = {"starts_in_reasoning": True} if attempt.starts_in_reasoning else {}
        return columns | {"prompt": attempt.prompt, "completion": attempt.completion} | opened

    def _batch(self, lists: Keywords, state: TrainerState) -> Keywords:
        return lists | {"prompts": lists["prompt"], "completions": lists["completion"]}


class TrlStyle(Style):
    """As TRL's GRPOTrainer calls a function on a conversational data set."""

    may_abstain = True

    @property
    def is_batch(self) -> bool:
        return True

    @property
    def reads_environments(self) -> bool:
        return "environments" in self.signature.named

    def offered(self, columns: Collection[str]) -> list[str]:
        return ["prompts", "completions", "completion_ids", *TRL_ONLY, *sorted(columns)]

    def shadowed(self, columns: Collection[str]) -> list[str]:
        return []  # in TRL too, `messages` is the column

    def advice(self, failure: str) -> str | None:
        if re.search(r"SimpleNamespace' object has no attribute|KeyError: 'environments'", failure):
            return USE_GET_REWARD
        took_messages_for_text = re.search(r"'list' object has no attribute|expected string.*'list'", failure)
        return DROP_TRL if took_messages_for_text else None

    def _row(self, attempt: Attempt) -> Keywords:
        own = {"prompts": attempt.asked, "completions": attempt.replies, "completion_ids": attempt.response_ids}
        copied = {} if attempt.environment is None else {"environments": SimpleNamespace(**attempt.environment)}
        return attempt.columns | own | copied

    def _batch(self, lists: Keywords, state: TrainerState) -> Keywords:
        return lists | {"trainer_state": state, "log_metric": MetricLog(), "log_extra": log_extra}


class VerlStyle(Style):
    """As verl's reward managers call `compute_score`. Its batch manager's keywords are the plurals."""

    @property
    def is_batch(self) -> bool:
        return "solution_strs" in self.signature.named

    def offered(self, columns: Collection[str]) -> list[str]:
        has_reference = not {"reward_model", "ground_truth", "answer"}.isdisjoint(columns)
        given = {"data_source": "data_source" in columns, "solution_str": True, "ground_truth": has_reference}
        return [self._spelled(name) for name, is_given in (given | {"extra_info": True}).items() if is_given]

    def advice(self, failure: str) -> str | None:
        return None

    def _row(self, attempt: Attempt) -> Keywords:
        """No other column: `score` and `method` are settings of verl's own functions."""
        columns, extra_info = attempt.columns, attempt.columns.get("extra_info") or {}
        if isinstance(extra_info, dict):
            turns = 1 + len(list(groupby(attempt.replies, is_reply)))  # the prompt is one, as are a turn's tool results
            extra_info = extra_info | {"num_turns": turns, "rollout_reward_scores": {}}
        row = {"solution_str": attempt.response, "ground_truth": _ground_truth(columns), "extra_info": extra_info}
        row |= {"data_source": columns["data_source"]} if "data_source" in columns else {}
        return {self._spelled(name): value for name, value in row.items()}

    def _batch(self, lists: Keywords, state: TrainerState) -> Keywords:
        return lists

    def _spelled(self, name: str) -> str:
        return f"{name}s" if self.is_batch else name


def style_of(reward: Reward, signature: Signature, columns: Collection[str]) -> Style:
    """A function that names verl's `solution_str` is verl's, unless it makes sense as one of ours."""
    asks = signature.named - {*columns, *reward.args}
    is_verls = asks & {"solution_str", "solution_strs"} and not asks & {"completion", "completions"}
    style = {"trl": TrlStyle, "verl": VerlStyle}[reward.style] if reward.style else VerlStyle if is_verls else Style
    return style(reward, signature)


def _ground_truth(columns: dict[str, Any]) -> Any:
    """Where verl keeps it comes first: beside that, `answer` is often the worked solution."""
    holders = [holder for holder in (columns.get("reward_model"), columns) if isinstance(holder, dict)]
    found = [holder.get("ground_truth") for holder in holders]
    return next((value for value in found if value is not None), columns.get("answer"))
