"""Runs episodes turn by turn, each on a thread of its own, so that a slow tool holds up no other episode.

The model is always served the text that the chat template gives for the messages so far. Where that extends what it
has already read and written, only the new end is tokenised, so the sampled ids stay. Otherwise a new sequence starts.
"""

import math
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.chat.images import images_of, marked
from lorafit.data.chat.messages import Message, map_strings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import LAST, REPLY, TOOL, Tools, UnfitTemplate
from lorafit.data.prompts import Prompt
from lorafit.data.row import BadRow
from lorafit.engine.sampler import Sampler
from lorafit.errors import InputError, RunError
from lorafit.models.tokenizer import Tokenizer
from lorafit.rl.built_in import opens_reasoning
from lorafit.rl.environments import Environment, Environments, EpisodeFailed
from lorafit.rl.episode import Episode, Turn
from lorafit.rl.failures import CallFailure, Retries
from lorafit.rl.hosted import Illustrated
from lorafit.rl.replies import ParsedReply, ReplyParser
from lorafit.sampling.protocol import Answer, Completion, Request

EPISODES_PER_ENGINE = 256
CUT = " [cut]"
PROMPT_END = 16  # tokens, enough for the tag with which a template opens the reasoning
LONGEST_TOKEN = 128  # characters; text beyond this many for each token that fits is cut without tokenising it
USUAL_TOKEN = 4  # characters

DIVERGED = "The policy has diverged: its log-probs are not finite. Try a lower optimizer.lr."
LONGEST_REASON = 500  # characters of a parser's message


class Codec:
    """The tokenizer, chat template and reply parser that all of a run's dialogues share."""

    def __init__(self, config: Config, renderer: Renderer, tools: Tools) -> None:
        self.config, self.renderer = config, renderer
        self.tokenizer, self.stop_ids = renderer.template.tokenizer, renderer.prompting.stop_ids
        self.longest_text = LONGEST_TOKEN * config.data.max_length  # in characters; no longer observation can fit
        self.parser: ReplyParser | None = None
        self.compares_calls = any(reward.name == "json" for reward in config.grpo.reward)
        if config.grpo.is_interactive or self.compares_calls:
            self.template, self.escaper = renderer.template, renderer.escaper
        if config.grpo.is_interactive:
            self.parser = ReplyParser(renderer.template, tools)


class Dialogue:
    """An episode in progress."""

    def __init__(self, codec: Codec, prompt: Prompt, seed: int, engine: int) -> None:
        self._codec, self.prompt = codec, prompt
        self.episode = Episode(prompt.columns, list(prompt.conversation.messages), seed=seed, engine=engine)
        self.tokens = prompt.tokens  # The model is served these next.
        self._known = 0  # Earlier turns hold this many of them.
        self._addition = _said("user", "")

    @property
    def room(self) -> int:
        """The most tokens that the next reply may have."""
        config = self._codec.config
        return min(config.rollout.max_new_tokens, config.data.max_length - len(self.tokens))

    def extend_prompt(self, addition: str) -> None:
        """Add what the environment's `reset` returned to the prompt's last message, before the first turn."""
        if addition:
            self._addition = _said("user", addition)
            self.tokens = self._codec.renderer.encode(self._served, images_of(self._escaped))
            self.episode.asked = _extended(self.episode.asked, self._addition)

    def add_reply(self, completion: Completion) -> ParsedReply:
        codec, episode, stop_strings = self._codec, self.episode, self._codec.config.rollout.stop
        [episode.text] = completion_texts(codec.tokenizer, [completion.tokens], codec.stop_ids, stop_strings)
        episode.starts_in_reasoning = opens_reasoning(codec.tokenizer.decode(self.tokens[-PROMPT_END:]))
        episode.turns.append(Turn(self.tokens[self._known :], completion, continues=self._known > 0))
        episode.response_ids += completion.tokens
        self.tokens = self.tokens + completion.tokens
        reply = ParsedReply({"role": "assistant", "content": episode.text})
        if codec.parser:
            calls_so_far = sum(message["role"] == "tool" for message in episode.replies)
            reply = codec.parser.parse(self._served, episode.text, calls_so_far, completion.truncated)
            self._escaped.append(codec.parser.for_template(reply.message, episode.text))
        episode.replies.append(reply.message)
        episode.ends_in_call = bool(reply.calls or reply.malformed)
        if codec.compares_calls and self.prompt.columns.get("tool_calls"):
            parser = ReplyParser(codec.template, self.prompt.conversation.tools or [TOOL])
            calls = parser.parse(self._served, episode.text, 0, completion.truncated).calls
            episode.calls = [call["function"] for call in calls]
        return reply

    def observe(self, observations: list[Message]) -> bool:
        """Add what the model reads next, cut if need be. Return False if there is no room for another turn.

        The next reply keeps its `rollout.max_new_tokens`, or half of what is left where that is less.
        """
        most, new_tokens = self._codec.config.data.max_length, self._codec.config.rollout.max_new_tokens

        def serve(characters: int) -> tuple[str, list[int], int]:
            return self._serve([self._hidden(_shortened(message, characters)) for message in observations])

        longest = max(len(message["content"]) for message in observations)
        # The text that is tokenised grows only while it fits, so the work follows what is kept.
        characters = min(longest, USUAL_TOKEN * most)
        served, tokens, known = serve(characters)
        while characters < longest and len(tokens) <= most:
            characters = min(longest, 2 * characters)
            served, tokens, known = serve(characters)
        if len(tokens) > most - new_tokens:
            left = most - len(serve(0)[1])
            if left < 1:
                return False
            limit = most - min(new_tokens, (left + 1) // 2)
            if len(tokens) > limit:
                characters = bisect_left(range(1, characters), True, key=lambda count: len(serve(count)[1]) > limit)
                served, tokens, known = serve(characters)
        shown = [_shortened(message, characters) for message in observations]
        self.episode.observations_cut += sum(one != other for one, other in zip(shown, observations, strict=True))
        self.episode.replies += shown
        self.episode.response_ids += tokens[known:] if known else self._alone(shown)
        self._escaped += map(self._hidden, shown)
        self._served, self.tokens, self._known = served, tokens, known
        return True

    def _serve(self, observations: list[Message]) -> tuple[str, list[int], int]:
        """Return the next prompt's text, its tokens, and how many of those earlier turns already hold."""
        codec, last = self._codec, self.tokens[-1]
        served = self._render(messages := [*self._escaped, *observations])
        end = codec.tokenizer.decode([last]) if last in codec.stop_ids else ""
        so_far = self._served + self.episode.text + end
        if served.startswith(so_far):
            new = codec.renderer.encode(served[len(so_far) :], images_of(observations), after=end)
            return served, self.tokens + new, len(self.tokens)
        return served, codec.renderer.encode(served, images_of(messages)), 0

    def _alone(self, observations: list[Message]) -> list[int]:
        """Return the tokens that these would add after the last reply, had the template left the history as it was."""
        codec, last = self._codec, self.tokens[-1]
        reply: Message = REPLY
        if calls := self._escaped[-1].get("tool_calls"):
            marked = [call | {"function": call["function"] | {"arguments": {"text": LAST}}} for call in calls]
            reply = {"role": "assistant", "content": "", "tool_calls": marked}
        whole = self._render([*self._escaped[: len(self.episode.asked)], reply, *map(self._hidden, observations)])
        text = whole.split(LAST, len(calls) if calls else 1)[-1]
        if end := codec.template.ends.pattern.search(text):
            text = text[end.end() if last in codec.stop_ids else end.start() :]
        return codec.renderer.encode(text, images_of(observations))

    @cached_property
    def _escaped(self) -> list[Message]:
        """The messages to render, escaped so that text from outside cannot spell a control token."""
        codec, asked = self._codec, self.prompt.conversation.messages
        if as_text := codec.config.data.special_tokens_as_text:
            asked = map_strings(asked, lambda text: codec.renderer.escape(text, as_text))
        return _extended(asked, self._hidden(self._addition))

    @cached_property
    def _served(self) -> str:
        """The text of the latest prompt."""
        return self._render(self._escaped)

    def _render(self, messages: list[Message]) -> str:
        """An image that cannot be shown is no fault of the model's, so it ends the run and not only the episode."""
        row, has_images = self.prompt.conversation, bool(images_of(messages))
        if has_images and (refusal := self._codec.renderer.image_refusal):
            raise InputError(f"A tool or the environment returned an image, and {refusal}.")
        try:
            return self._codec.template.render(messages, row.tools, True, row.variables)
        except UnfitTemplate as error:
            if has_images:
                raise InputError(f"A tool or the environment returned an image, and {error}.") from None
            raise

    def _hidden(self, message: Message) -> Message:
        return message | {"content": self._codec.escaper.hide(message["content"])}


def _said(role: str, text: str) -> Message:
    images = {"images": text.images} if isinstance(text, Illustrated) else {}
    return {"role": role, "content": str(text)} | images


def _extended(messages: list[Message], addition: Message) -> list[Message]:
    last = messages[-1]
    if images := images_of([last, addition]):
        return [*messages[:-1], last | {"content": marked(last) + marked(addition), "images": images}]
    return [*messages[:-1], last | {"content": last["content"] + addition["content"]}]


def _shortened(message: Message, characters: int) -> Message:
    content = message["content"]
    return message if len(content) <= characters + len(CUT) else message | {"content": content[:characters] + CUT}


def completion_texts(
    tokenizer: Tokenizer, completions: Sequence[list[int]], stop_ids: Collection[int], stop_strings: Sequence[str]
) -> list[str]:
    """Decode completions for rewards and people. Tags such as `</think>` stay, but stop tokens and padding do not."""
    filler = [token for token in (tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token) if token]
    unasked = [token for token in filler if not any(token in stop for stop in stop_strings)]
    hidden = {*stop_ids, *tokenizer.convert_tokens_to_ids(unasked)}
    return [tokenizer.decode([token for token in tokens if token not in hidden]) for tokens in completions]


@dataclass
class _Game:
    """A group's episodes in progress."""

    dialogues: list[Dialogue]
    retries: dict[str, Retries]
    running: int
    ended: Future[list[Episode]] = field(default_factory=Future)


class EpisodeRunner:
    def __init__(
        self, config: Config, renderer: Renderer, tools: Tools, log_file: Path | None, keeps_attributes: bool
    ) -> None:
        """With `keeps_attributes`, each episode gets a copy of its environment's attributes at the end."""
        self._config, self._keeps_attributes = config, keeps_attributes
        self._codec = Codec(config, renderer, tools)
        self._environments = Environments(config.grpo, log_file, self._codec.longest_text)
        self._loads: Counter[int] = Counter()  # the episodes of each engine that have not ended
        self._threads: ThreadPool | None = None
        self._lock = threading.Lock()

    def start(
        self, sampler: Sampler, prompts: Sequence[Prompt], seeds: Sequence[int], size: int
    ) -> list[Future[list[Episode]]]:
        """Start a group of `size` episodes for each prompt. When they end, only those that failed have a reward."""
        grpo, retries, games = self._config.grpo, dict[str, Retries](), []
        with self._lock:
            most = grpo.concurrent_episodes or EPISODES_PER_ENGINE * sampler.engines
            self._threads = self._threads or ThreadPool(most if grpo.is_interactive else 1)
            for prompt, seed in zip(prompts, seeds, strict=True):
                engine = min(range(sampler.engines), key=self._loads.__getitem__)
                self._loads[engine] += size
                games.append(_Game([Dialogue(self._codec, prompt, seed, engine) for _ in range(size)], retries, size))
        if grpo.environment:  # It may give each episode a prompt of its own.
            for game in games:
                self._queue(sampler, game, None)
        else:
            requests = [self._request(game.dialogues[0], size, seed) for game, seed in zip(games, seeds, strict=True)]
            for game, opening in zip(games, sampler.submit_all(requests), strict=True):
                opening.add_done_callback(partial(self._queue, sampler, game))
        return [game.ended for game in games]

    def close(self) -> None:
        self._environments.close()
        if self._threads:
            self._threads.terminate()

    def _queue(self, sampler: Sampler, game: _Game, opening: Answer | None) -> None:
        """`opening` has the group's first replies, which one request has sampled."""
        assert self._threads is not None
        with suppress(ValueError):  # The runner has been closed meanwhile.
            for member in range(len(game.dialogues)):
                self._threads.apply_async(self._play, (sampler, game, member, opening))

    def _play(self, sampler: Sampler, game: _Game, member: int, opening: Answer | None) -> None:
        dialogue = game.dialogues[member]
        try:
            self._run_episode(dialogue, member, sampler, opening, game.retries)
        except Exception as error:
            with suppress(InvalidStateError):  # The group's first error stays.
                game.ended.set_exception(error)
        with self._lock:
            self._loads[dialogue.episode.engine] -= 1
            game.running -= 1
            is_last = not game.running
        if is_last and not game.ended.done():
            game.ended.set_result([each.episode for each in game.dialogues])

    def _run_episode(
        self, dialogue: Dialogue, member: int, sampler: Sampler, opening: Answer | None, retries: dict[str, Retries]
    ) -> None:
        """`member` is the episode's place in its group."""
        grpo, episode = self._config.grpo, dialogue.episode
        try:
            with closing(Environment(self._environments, episode.seed, retries)) as environment:
                if grpo.environment:
                    _reset(dialogue, environment)
                while True:
                    reply = dialogue.add_reply(self._sample(dialogue, member, sampler, opening))
                    observations = self._respond(episode, environment, reply)
                    if not observations or len(episode.turns) == grpo.max_turns:
                        break
                    if not dialogue.observe(observations):
                        episode.is_out_of_room = True
                        break
                if grpo.environment:
                    _add_reward(episode, environment.get_reward())
                    episode.environment = environment.attributes() if self._keeps_attributes else None
            episode.response = self._codec.tokenizer.decode(episode.response_ids, skip_special_tokens=True)
        except EpisodeFailed as error:
            episode.fail(error.failure, grpo.leave_out_failures)
        except BadRow as error:  # The chat template refused what the model wrote, or what `reset` returned.
            failure = CallFailure(str(error), "completion" if episode.turns else "elsewhere")
            episode.fail(failure, grpo.leave_out_failures)

    def _sample(self, dialogue: Dialogue, member: int, sampler: Sampler, opening: Answer | None) -> Completion:
        turn = len(dialogue.episode.turns)
        if opening and not turn:
            completion = opening.result()[member]
        else:
            seed = derived_seed(dialogue.episode.seed, member, turn)
            answer = sampler.submit(self._request(dialogue, 1, seed))
            if isinstance(refusal := answer.exception(), InputError):  # vLLM cannot take what this episode holds.
                raise EpisodeFailed(CallFailure(str(refusal), "elsewhere"))
            [completion] = answer.result()
        if not math.isfinite(sum(completion.logprobs)):
            raise RunError(DIVERGED)
        return completion

    def _respond(self, episode: Episode, environment: Environment, reply: ParsedReply) -> list[Message]:
        """Return the messages that the model reads next. An empty list ends the episode."""
        if reply.calls:
            outputs = environment.call([call["function"] for call in reply.calls])
            episode.tool_calls += len(outputs)
            episode.tool_errors += sum(is_error for _, is_error in outputs)
            return [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]} | _said("tool", text)
                for call, (text, _) in zip(reply.calls, outputs, strict=True)
            ]
        if reply.malformed:
            episode.tool_calls += 1
            episode.tool_errors += 1
        if reply.malformed and not episode.turns[-1].completion.truncated:
            # The user says this, because some templates refuse or drop a tool's message that answers no call.
            return [{"role": "user", "content": f"Error: malformed tool call: {reply.malformed[:LONGEST_REASON]}"}]
        if not self._config.grpo.environment:
            return []
        observation, reward, is_done = environment.step(reply.message["content"])
        _add_reward(episode, reward)
        return [] if is_done else [_said("user", observation)]

    def _request(self, dialogue: Dialogue, count: int, seed: int) -> Request:
        rollout, engine = self._config.rollout, dialogue.episode.engine
        return Request(dialogue.tokens, count, dialogue.room, seed, rollout.temperature, rollout.stop, engine=engine)


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _reset(dialogue: Dialogue, environment: Environment) -> None:
    dialogue.extend_prompt(environment.reset(dialogue.prompt.columns | {"prompt": dialogue.prompt.text}))
    if not dialogue.episode.asked[-1]["content"]:
        raise EpisodeFailed(CallFailure("reset returned no text, and the row has no prompt", "elsewhere"))
    if dialogue.room < 1:
        raise EpisodeFailed(CallFailure("reset made the prompt longer than data.max_length", "elsewhere"))


def _add_reward(episode: Episode, reward: float | None) -> None:
    if reward is not None:
        episode.environment_reward = (episode.environment_reward or 0.0) + reward
