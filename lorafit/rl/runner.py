"""Plays episodes, each at its own pace."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from lorafit.data.chat.messages import Message
from lorafit.data.prompts import Prompt
from lorafit.data.row import BadRow
from lorafit.engine.sampler import Sampler
from lorafit.errors import RunError
from lorafit.rl.dialogue import Codec, Dialogue
from lorafit.rl.environments import Environment, Environments, EpisodeFailed
from lorafit.rl.failures import Failure, Retries
from lorafit.rl.replies import Reply
from lorafit.rl.reward_styles import Attempt
from lorafit.sampling.protocol import Completion, Request

type Submit = Callable[[Request], Future[list[Completion]]]

DIVERGED = "The policy has diverged: its log-probs are not finite. Try a lower optimizer.lr."
LONGEST_REASON = 500  # characters of a parser's message


@dataclass
class Episode:
    prompt: Prompt
    seed: int  # its group's
    member: int  # its place in the group
    dialogue: Dialogue
    opening: Future[list[Completion]] | None = None  # the group's first turns, where they share a prompt
    reward: float | None = None  # the environment's, if it gives any
    attributes: dict[str, Any] | None = None  # the environment's, at the end
    failure: Failure | None = None
    is_out_of_room: bool = False
    ends_in_call: bool = False  # its last reply is a tool call, sound or malformed, and so is no answer
    counts: dict[str, int] = field(default_factory=lambda: {"tool_calls": 0, "tool_errors": 0})

    def add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.reward = (self.reward or 0.0) + reward

    def attempt(self) -> Attempt:
        said = self.dialogue
        return Attempt(
            columns=self.prompt.columns,
            asked=said.asked,
            replies=said.replies,
            completion=said.text,
            completion_ids=[token for turn in said.turns for token in turn.completion.tokens],
            response_ids=said.response_ids,
            response=said.response,
            group=self.seed,
            truncated=said.turns[-1].completion.truncated or self.ends_in_call,
            starts_in_reasoning=said.starts_in_reasoning,
            environment_reward=self.reward,
            environment=self.attributes,
        )


@dataclass(frozen=True)
class Player:
    codec: Codec
    environments: Environments
    keeps_attributes: bool = False

    def play(self, sampler: Sampler, prompts: Sequence[Prompt], seeds: Sequence[int], size: int) -> list[Episode]:
        """`size` episodes of each prompt, in order."""
        config = self.codec.config
        episodes = [
            Episode(prompt, seed, member, Dialogue(self.codec, prompt))
            for prompt, seed in zip(prompts, seeds, strict=True)
            for member in range(size)
        ]
        if not config.grpo.environment:
            openings = sampler.submit_all([self._request(each.dialogue, size, each.seed) for each in episodes[::size]])
            for number, episode in enumerate(episodes):
                episode.opening = openings[number // size]
        retries: dict[str, Retries] = {}
        with ThreadPool(min(len(episodes), config.grpo.concurrent_episodes)) as threads:
            for _ in threads.imap_unordered(lambda episode: self._play(episode, sampler.submit, retries), episodes):
                pass  # the first error is raised as soon as it happens
        return episodes

    def _play(self, episode: Episode, submit: Submit, retries: dict[str, Retries]) -> None:
        grpo = self.codec.config.grpo
        try:
            with self.environments.open(episode.seed, retries=retries) as environment:
                if grpo.environment:
                    self._reset(episode, environment)
                dialogue = episode.dialogue
                while True:
                    reply = dialogue.add_reply(self._sample(episode, submit))
                    episode.ends_in_call = bool(reply.calls or reply.malformed)
                    observations = self._respond(episode, environment, reply)
                    if not observations or len(dialogue.turns) == grpo.max_turns:
                        break
                    if not dialogue.observe(observations):
                        episode.is_out_of_room = True
                        break
                if grpo.environment:
                    episode.add_reward(environment.get_reward())
                    episode.attributes = environment.attributes() if self.keeps_attributes else None
        except EpisodeFailed as error:
            episode.failure = error.failure
        except BadRow as error:  # the template refuses what the model wrote, or what `reset` did
            episode.failure = Failure(str(error), "completion" if episode.dialogue.turns else "elsewhere")

    def _reset(self, episode: Episode, environment: Environment) -> None:
        prompt = episode.prompt
        episode.dialogue = Dialogue(self.codec, prompt, environment.reset(prompt.columns | {"prompt": prompt.text}))
        if not episode.dialogue.asked[-1]["content"]:
            raise EpisodeFailed(Failure("reset returned no text, and the row has no prompt", "elsewhere"))
        if episode.dialogue.room < 1:
            raise EpisodeFailed(Failure("reset made the prompt longer than data.max_length", "elsewhere"))

    def _sample(self, episode: Episode, submit: Submit) -> Completion:
        turn = len(episode.dialogue.turns)
        if episode.opening and not turn:
            completion = episode.opening.result()[episode.member]
        else:
            seed = derived_seed(episode.seed, episode.member, turn)
            [completion] = submit(self._request(episode.dialogue, 1, seed)).result()
        if not math.isfinite(sum(completion.logprobs)):
            raise RunError(DIVERGED)
        return completion

    def _respond(self, episode: Episode, environment: Environment, reply: Reply) -> list[Message]:
        """What the model reads next. Nothing ends the episode."""
        if reply.calls:
            outputs = environment.call([call["function"] for call in reply.calls])
            episode.counts["tool_calls"] += len(outputs)
            episode.counts["tool_errors"] += sum(is_error for _, is_error in outputs)
            return [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}
                for call, (text, _) in zip(reply.calls, outputs, strict=True)
            ]
        if reply.malformed:
            episode.counts["tool_calls"] += 1
            episode.counts["tool_errors"] += 1
        if reply.malformed and not episode.dialogue.turns[-1].completion.truncated:
            # Not a tool's message: some templates refuse or drop one that answers no call.
            return [{"role": "user", "content": f"Error: malformed tool call: {reply.malformed[:LONGEST_REASON]}"}]
        if not self.codec.config.grpo.environment:
            return []
        observation, reward, is_done = environment.step(reply.message["content"])
        episode.add_reward(reward)
        return [] if is_done else [{"role": "user", "content": observation}]

    def _request(self, dialogue: Dialogue, count: int, seed: int) -> Request:
        rollout = self.codec.config.rollout
        return Request(dialogue.tokens, count, dialogue.room, seed, rollout.temperature, tuple(rollout.stop))


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
