"""The keywords with which a reward is called: lorafit's own, TRL's or verl's."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from lorafit.config.tasks import Reward
from lorafit.data.chat.images import as_parts, images_of, text_of
from lorafit.data.chat.messages import is_reply
from lorafit.rl.episode import Episode
from lorafit.rl.reward_function import Keywords, MetricLog, Signature, TrainerState, log_extra

# These go only to a function that names them, as one that takes `**kwargs` may store or pass on all that it gets.
ON_REQUEST = ("messages", "completion_ids", "truncated")
PICTURES = ("image", "images")  # They too go only to a function that names them, in place of the row's paths.
TRL_ONLY = ("trainer_state", "log_metric", "log_extra", "environments")
USE_TRL = "If it was written for TRL, add `style: trl` beside its name."
DROP_TRL = "`style: trl` gives each completion as a list of messages; if the function takes text, remove the style."
USE_GET_REWARD = (
    "A function with a parameter `environments` gets copies of their numbers, texts, lists and dicts. "
    "For anything else, give the environment a `get_reward` method."
)


@dataclass(frozen=True)
class Style:
    """Calls a reward with lorafit's own keywords. The subclasses call it as TRL and verl do."""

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
        """Return the keywords that the reward can count on, if every row has these columns."""
        return [*(["prompts", "completions"] if self.is_batch else ["prompt", "completion"]), *sorted(columns)]

    def rows(self, episodes: Sequence[Episode]) -> list[Keywords]:
        """Return each episode's keywords. In a batch, a column that only some rows have is None in the others."""
        rows = [self._requested(episode) | self._row(episode) | self._pictures(episode) for episode in episodes]
        absent = dict.fromkeys(name for row in rows for name in row) if self.is_batch else {}
        return [absent | row for row in rows]

    def keywords(self, row: Keywords) -> Keywords:
        return self.signature.select(row | self.reward.args)

    def batch_keywords(self, rows: Sequence[Keywords], state: TrainerState) -> Keywords:
        return self.keywords(self._batch({name: [row[name] for row in rows] for name in rows[0]}, state))

    def problems(self, columns: Collection[str]) -> Iterator[str]:
        name, args, offered = self.reward.name, self.reward.args, self.offered(columns)
        if missing := sorted(self.signature.required - {*offered, *ON_REQUEST, "images", *args}):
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
        """Return the parameters that get a data column of the same name in place of the episode's value."""
        if self.reward.is_built_in:
            return []
        return sorted(self.signature.named.intersection(ON_REQUEST, self.offered(columns)) - self.reward.args.keys())

    def advice(self, failure: str) -> str | None:
        """Suggest another style, if that would explain this failure."""
        if self.is_batch:  # It may have taken text for messages, looked for one of TRL's keywords, or abstained.
            missed = "|".join((*TRL_ONLY, "completion_ids"))
            signs = rf"string ind|'str' object has no attribute 'get'|KeyError: '({missed})'|^returned None"
            return USE_TRL if re.search(signs, failure) else None
        took_one_for_all = re.match("raised TypeError|returned a list", failure)
        return USE_TRL if took_one_for_all and self.signature.required == {"completion_ids"} else None

    def _sees_completion(self, hidden: Collection[str]) -> bool:
        sampled = {"completion", "completions", *ON_REQUEST}.difference(hidden)
        return self.signature.takes_any or not self.signature.named.isdisjoint(sampled)

    def _requested(self, episode: Episode) -> Keywords:
        values = {
            "messages": list(map(as_parts, episode.messages)),
            "completion_ids": episode.sampled_tokens,
            "truncated": episode.turns[-1].completion.truncated or episode.ends_in_call,
        }
        return {name: value for name, value in values.items() if name in self.signature.named}

    def _pictures(self, episode: Episode) -> Keywords:
        """Return the episode's images as PIL's."""
        if not (named := self.signature.named.intersection(PICTURES)):
            return {}
        if not (pictures := [image.pixels() for image in images_of(episode.messages)]):
            return {name: episode.columns.get(name, [] if name == "images" else None) for name in named}
        return {name: pictures if name == "images" else pictures[0] for name in named}

    def _row(self, episode: Episode) -> Keywords:
        columns = episode.columns
        if self.reward.is_built_in:  # No column may stand in for what was sampled.
            columns = {name: columns.get(name) for name in ("answer", "pattern", "tool_calls")}
            columns["calls"] = episode.calls
        opened = {"starts_in_reasoning": True} if episode.starts_in_reasoning else {}
        prompt = next(text_of(message) for message in reversed(episode.asked) if message["role"] == "user")
        return columns | {"prompt": prompt, "completion": episode.text} | opened

    def _batch(self, lists: Keywords, state: TrainerState) -> Keywords:
        return lists | {"prompts": lists["prompt"], "completions": lists["completion"]}


class TrlStyle(Style):
    """Calls a reward as TRL's GRPOTrainer does on a conversational data set."""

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
        return []  # TRL also passes the column under the name `messages`.

    def advice(self, failure: str) -> str | None:
        if re.search(r"SimpleNamespace' object has no attribute|KeyError: 'environments'", failure):
            return USE_GET_REWARD
        took_messages_for_text = re.search(r"'list' object has no attribute|expected string.*'list'", failure)
        return DROP_TRL if took_messages_for_text else None

    def _row(self, episode: Episode) -> Keywords:
        asked, replies = (list(map(as_parts, messages)) for messages in (episode.asked, episode.replies))
        own = {"prompts": asked, "completions": replies, "completion_ids": episode.response_ids}
        copied = {} if episode.environment is None else {"environments": SimpleNamespace(**episode.environment)}
        return episode.columns | own | copied

    def _batch(self, lists: Keywords, state: TrainerState) -> Keywords:
        return lists | {"trainer_state": state, "log_metric": MetricLog(), "log_extra": log_extra}


class VerlStyle(Style):
    """Calls a reward as verl calls `compute_score`. A batch function takes the same keywords in the plural."""

    @property
    def is_batch(self) -> bool:
        return "solution_strs" in self.signature.named

    def offered(self, columns: Collection[str]) -> list[str]:
        has_reference = not {"reward_model", "ground_truth", "answer"}.isdisjoint(columns)
        given = {"data_source": "data_source" in columns, "solution_str": True, "ground_truth": has_reference}
        return [self._spelled(name) for name, is_given in (given | {"extra_info": True}).items() if is_given]

    def advice(self, failure: str) -> str | None:
        return None

    def _row(self, episode: Episode) -> Keywords:
        """Pass no other column, because `score` and `method` are settings of verl's own functions."""
        columns, extra_info = episode.columns, episode.columns.get("extra_info") or {}
        if isinstance(extra_info, dict):
            turns = 1 + len(list(groupby(episode.replies, is_reply)))  # The prompt is a turn, as is a run of results.
            extra_info = extra_info | {"num_turns": turns, "rollout_reward_scores": {}}
        row = {"solution_str": episode.response, "ground_truth": _ground_truth(columns), "extra_info": extra_info}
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
    """Prefer verl's own place for the reference, since in such rows `answer` is often the worked solution."""
    holders = [holder for holder in (columns.get("reward_model"), columns) if isinstance(holder, dict)]
    found = [holder.get("ground_truth") for holder in holders]
    return next((value for value in found if value is not None), columns.get("answer"))
