"""Runs episodes, each on a thread of its own, so that a slow tool holds up no other episode."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.chat.messages import Message
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import Tools
from lorafit.data.prompts import Prompt
from lorafit.data.row import BadRow
from lorafit.engine.sampler import Sampler
from lorafit.errors import RunError
from lorafit.rl.dialogue import Codec, Dialogue
from lorafit.rl.environments import Environment, Environments, EpisodeFailed
from lorafit.rl.episode import Episode
from lorafit.rl.failures import CallFailure, Retries
from lorafit.rl.replies import ParsedReply
from lorafit.sampling.protocol import Completion, Request

type Opening = Future[list[Completion]]  # the first replies of a group's episodes, sampled by one request

DIVERGED = "The policy has diverged: its log-probs are not finite. Try a lower optimizer.lr."
LONGEST_REASON = 500  # characters of a parser's message


class EpisodeRunner:
    def __init__(
        self, config: Config, renderer: Renderer, tools: Tools, log_file: Path | None, keeps_attributes: bool
    ) -> None:
        """With `keeps_attributes`, each episode gets a copy of its environment's attributes at the end."""
        self._config, self._keeps_attributes = config, keeps_attributes
        self._codec = Codec(config, renderer, tools)
        self._environments = Environments(config.grpo, log_file, self._codec.longest_text)

    def run(self, sampler: Sampler, prompts: Sequence[Prompt], seeds: Sequence[int], size: int) -> list[Episode]:
        """Return `size` episodes for each prompt, in order. Only those that failed have a reward yet."""
        dialogues = [
            Dialogue(self._codec, prompt, seed)
            for prompt, seed in zip(prompts, seeds, strict=True)
            for _ in range(size)
        ]
        openings: Sequence[Opening | None] = [None] * len(prompts)
        if not self._config.grpo.environment:  # An environment may give each episode a prompt of its own.
            openings = sampler.submit_all([self._request(each, size, each.episode.seed) for each in dialogues[::size]])
        retries: dict[str, Retries] = {}

        def run_one(number: int) -> None:
            self._run_episode(dialogues[number], number % size, sampler, openings[number // size], retries)

        with ThreadPool(min(len(dialogues), self._config.grpo.concurrent_episodes)) as threads:
            for _ in threads.imap_unordered(run_one, range(len(dialogues))):
                pass  # The first error is raised as soon as it happens.
        return [dialogue.episode for dialogue in dialogues]

    def close(self) -> None:
        self._environments.close()

    def _run_episode(
        self, dialogue: Dialogue, member: int, sampler: Sampler, opening: Opening | None, retries: dict[str, Retries]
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

    def _sample(self, dialogue: Dialogue, member: int, sampler: Sampler, opening: Opening | None) -> Completion:
        turn = len(dialogue.episode.turns)
        if opening and not turn:
            completion = opening.result()[member]
        else:
            seed = derived_seed(dialogue.episode.seed, member, turn)
            [completion] = sampler.submit(self._request(dialogue, 1, seed)).result()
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
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}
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
        return [] if is_done else [{"role": "user", "content": observation}]

    def _request(self, dialogue: Dialogue, count: int, seed: int) -> Request:
        rollout = self._config.rollout
        return Request(dialogue.tokens, count, dialogue.room, seed, rollout.temperature, tuple(rollout.stop))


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
