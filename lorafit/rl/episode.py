"""Episodes and groups, the two forms between a prompt and its Datums."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, TypeAdapter

from lorafit.data.chat.messages import Message
from lorafit.data.datum import Datum
from lorafit.data.tokens import ImageSpan, Tokens, images_in
from lorafit.errors import InputError
from lorafit.models.image import Image
from lorafit.rl.failures import CallFailure
from lorafit.sampling.protocol import Completion

UNSAVED = Field(exclude=True)


# A stored group holds each of its images once, and names it by its digest. pydantic's context is that table.
def _digest(image: Image, info: Any) -> str:
    info.context[image.digest] = image
    return image.digest


def _with_images(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [each | {"images": list(map(change, each["images"]))} if "images" in each else each for each in messages]


def _store_messages(messages: list[Message], info: Any) -> list[Message]:
    return _with_images(messages, lambda image: _digest(image, info))


def _load_messages(messages: list[Message], info: Any) -> list[Message]:
    return _with_images(messages, info.context.__getitem__)


def _store_tokens(tokens: list[int], info: Any) -> Any:
    spans = [vars(span) | {"image": _digest(span.image, info)} for span in images_in(tokens)]
    return {"ids": list(tokens), "images": spans} if spans else list(tokens)


def _load_tokens(stored: Any, info: Any) -> list[int]:
    if isinstance(stored, list):
        return stored
    spans = (
        ImageSpan(**span | {"image": info.context[span["image"]], "grid": span["grid"] and tuple(span["grid"])})
        for span in stored["images"]
    )
    return Tokens(stored["ids"], spans)


Messages = Annotated[list[Message], AfterValidator(_load_messages), PlainSerializer(_store_messages)]
StoredTokens = Annotated[list[int], PlainValidator(_load_tokens), PlainSerializer(_store_tokens)]


@dataclass(frozen=True)
class Turn:
    """One reply of the model, and the tokens that it read first."""

    read: StoredTokens  # A turn that continues the last one holds only the tokens that are new.
    completion: Completion
    continues: bool = False  # False starts a new sequence, as when the chat template rewrites earlier turns.


@dataclass
class Episode:
    """One attempt at a prompt. It is a single reply, unless the run has tools or an environment."""

    columns: dict[str, Any] = field(default_factory=dict)  # the row's, with any reference under `answer`
    asked: Messages = field(default_factory=list)  # the prompt's messages
    replies: Messages = field(default_factory=list)  # the model's messages, and the observations between them
    turns: list[Turn] = field(default_factory=list)  # It is empty if the episode failed before the first reply.
    text: str = ""  # the model's last reply
    seed: int = 0  # The episodes of a group share it.
    is_out_of_room: bool = False  # data.max_length left no room for another turn.
    tool_calls: int = 0
    tool_errors: int = 0
    observations_cut: int = 0

    reward: float | None = None  # the weighted sum of the rewards; None leaves the episode out of training
    reward_parts: dict[str, float] = field(default_factory=dict)  # each reward's value, and what it logged
    reward_notes: dict[str, str] = field(default_factory=dict)  # the text that rewards returned, such as a reason
    failure: str | None = None  # why a reward, a tool or the environment failed

    # A task fills these in. Each has a value for every sampled token.
    old_logprobs: list[float] | None = None
    teacher_logprobs: list[float] | None = None

    # Only the sampling and the scoring read these, so a checkpoint leaves them out.
    engine: Annotated[int, UNSAVED] = 0  # All its turns go to this engine of the sampler, which has them cached.
    outcomes: Annotated[dict[str, Any], UNSAVED] = field(default_factory=dict)  # of the rewards that have been called
    response_ids: Annotated[list[int], UNSAVED] = field(default_factory=list)  # all tokens after the prompt
    response: Annotated[str, UNSAVED] = ""  # their text without special tokens, as verl decodes it
    starts_in_reasoning: Annotated[bool, UNSAVED] = False  # The chat template opened the reasoning before `text`.
    ends_in_call: Annotated[bool, UNSAVED] = False  # The last reply is a tool call, so it is no answer.
    calls: Annotated[list[dict[str, Any]], UNSAVED] = field(default_factory=list)  # its calls, if the row has some
    environment_reward: Annotated[float | None, UNSAVED] = None
    environment: Annotated[dict[str, Any] | None, UNSAVED] = None  # its final attributes, if a reward asks for them
    parts_at_failure: Annotated[dict[str, float], UNSAVED] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        return self.asked + self.replies

    @property
    def sampled_tokens(self) -> list[int]:
        """The tokens that the model wrote, in all its turns."""
        return [token for turn in self.turns for token in turn.completion.tokens]

    @property
    def sampled_logprobs(self) -> list[float]:
        """The sampler's log-prob of each of `sampled_tokens`."""
        return [value for turn in self.turns for value in turn.completion.logprobs]

    @property
    def versions(self) -> list[str]:
        """The version of the weights that sampled each of `sampled_tokens`."""
        return [version for turn in self.turns for version in turn.completion.versions]

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return sum(len(turn.completion.tokens) for turn in self.turns)

    @property
    def total_length(self) -> int:
        """The number of tokens in the episode's Datums, read or sampled."""
        return self.length + sum(len(turn.read) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        """Whether rollout.max_new_tokens cut off a reply, or data.max_length ended the episode."""
        return self.is_out_of_room or any(turn.completion.truncated for turn in self.turns)

    def datums(self, weights: ArrayLike = 1.0, **inputs: ArrayLike | None) -> list[Datum]:
        """The sequences to train on, whose targets are the sampled tokens, exactly as the model was served them.

        There is one, or more where the chat template rewrote earlier turns. `weights` and each of the loss's `inputs`
        is one number, or a number for each sampled token. An input that is None is left out.
        """
        by_token = {name: self._by_token(name, values) for name, values in inputs.items() if values is not None}
        target_weights = self._by_token("weights", weights)
        data, start = [], 0
        for tokens, is_sampled in self._sequences():
            own = slice(start, start + int(is_sampled.sum()))
            start = own.stop
            token_weights = np.zeros(len(tokens))
            token_weights[is_sampled] = target_weights[own]
            is_target = token_weights[is_sampled].astype(np.float32) != 0  # A Datum has no input where the weight is 0.
            data.append(Datum(tokens, token_weights, {name: each[own][is_target] for name, each in by_token.items()}))
        return data

    def fail(self, failure: CallFailure, leave_out: bool) -> None:
        """Score a failure as 0 if the model may have caused it, or the model could learn to fail instead of to err."""
        self.reward = 0.0 if failure.cause == "completion" and not leave_out else None
        self.failure, self.parts_at_failure = failure.reason, self.reward_parts

    def _by_token(self, name: str, values: ArrayLike) -> NDArray[Any]:
        if np.shape(values) not in ((), (self.length,)):
            raise InputError(f"{name}: give one number, or one for each of the episode's {self.length} sampled tokens")
        return np.broadcast_to(values, self.length)

    def _sequences(self) -> Iterator[tuple[list[int], NDArray[np.bool_]]]:
        """Each run of turns that continue one another, as its tokens and which of them were sampled."""
        starts = [number for number, turn in enumerate(self.turns) if not turn.continues]
        for start, end in zip(starts, [*starts[1:], len(self.turns)], strict=False):
            tokens = Tokens()
            is_sampled: list[bool] = []
            for turn in self.turns[start:end]:
                tokens += turn.read + turn.completion.tokens
                is_sampled += [False] * len(turn.read) + [True] * len(turn.completion.tokens)
            yield tokens, np.array(is_sampled)


@dataclass
class Group:
    """The episodes that were sampled for one prompt."""

    prompt: str  # the last thing that the user said
    episodes: list[Episode]
    step: int | None = None  # the steps that the run had taken when the group's first token was sampled

    @property
    def scored(self) -> list[Episode]:
        """The episodes that have a reward. The others are left out of training."""
        return [episode for episode in self.episodes if episode.reward is not None]

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ, so that some episodes are better than others."""
        return len({episode.reward for episode in self.scored}) > 1

    def to_json(self) -> dict[str, Any]:
        """The group as plain data, which `run.state` can keep."""
        images: dict[str, Image] = {}
        stored = _GROUP.dump_python(self, mode="json", context=images)
        files = {digest: b64encode(image.content).decode() for digest, image in images.items()}
        return stored | {"images": files} if files else stored

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Group":
        images = {digest: Image.of(b64decode(file)) for digest, file in stored.get("images", {}).items()}
        return _GROUP.validate_python(stored, context=images)


_GROUP = TypeAdapter(Group)


def score_failures_as_worst(episodes: Sequence[Episode]) -> None:
    """Lower a failure's 0 to the worst reward among `episodes`, so that failing never pays. Do so for each part too."""
    sound = [episode for episode in episodes if not episode.failure]
    worst = min([0.0, *(episode.reward or 0.0 for episode in sound)])
    worst_parts: dict[str, float] = {}
    for episode in sound:
        worst_parts |= {name: min(value, worst_parts.get(name, 0.0)) for name, value in episode.reward_parts.items()}
    for episode in episodes:
        if episode.failure and episode.reward is not None:
            episode.reward, episode.reward_parts = worst, worst_parts | episode.parts_at_failure
