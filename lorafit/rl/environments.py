"""A process for each episode's tools and environment, forked from one that has imported them.

So a slow tool holds up no other episode, and a hang or a crash costs only its own.
"""

import errno
import os
import resource
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from lorafit.config.schema import Config
from lorafit.config.tasks import GrpoConfig
from lorafit.data.chat.renderer import Renderer
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.prompts import Prompt, column_names, load_held_out_prompts, load_prompts
from lorafit.errors import InputError, RunError
from lorafit.rl.failures import CallFailure, Retries
from lorafit.rl.hosted import Interface, Output, create, invoke, preload
from lorafit.rl.replies import ReplyParser
from lorafit.rl.rewards import reads_reference
from lorafit.rl.sandbox import IMPORT_SECONDS, NO_ROOM, CodeWorker, NeverBegan, ProcessEnded, TimedOut, loading_failure

SPARE_DESCRIPTORS = 32  # Episodes leave this many free for the rest of the run.
STARTS, PAUSE = 5, 1.0  # While no episode has a process, a start is tried this often, these seconds apart.


class EpisodeFailed(Exception):
    """A tool or the environment failed in a way that ends the episode."""

    def __init__(self, failure: CallFailure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


class Environments:
    """Starts and ends the processes of a run's episodes."""

    def __init__(self, grpo: GrpoConfig, log_file: Path | None = None, longest_text: int | None = None) -> None:
        """A worker cuts each text to `longest_text` characters, so that no more than can be used is ever sent."""
        self.grpo, self._log_file, self.longest_text = grpo, log_file, longest_text
        self.keys = " and ".join(f"grpo.{key}" for key in ("tools", "environment") if getattr(grpo, key))
        self._parent: CodeWorker | None = None
        self._workers: set[CodeWorker] = set()
        self._changed, self._is_closed = threading.Condition(), False

    def start(self) -> CodeWorker:
        """Start a process. If the machine has no room for one, wait for other episodes to end."""
        starts = 0
        while True:
            try:
                return self._start()
            except (OSError, NeverBegan) as error:
                with self._changed:
                    starts = 0 if self._workers else starts + 1
                    if starts == STARTS:
                        raise RunError(NO_ROOM.format(key=self.keys, error=error)) from error
                    self._changed.wait(PAUSE)

    def end(self, worker: CodeWorker) -> None:
        worker.close()
        with self._changed:
            self._workers.discard(worker)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            if self._parent:
                self._parent.close()

    def _start(self) -> CodeWorker:
        with self._changed:
            if self._is_closed:
                raise EpisodeFailed(CallFailure("the run has ended", "elsewhere"))
            if self._workers and _free_descriptors() < SPARE_DESCRIPTORS:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if not (self._parent and self._parent.alive):
                self._start_parent()
            assert self._parent
            worker = self._parent.fork()
            self._workers.add(worker)
        try:
            worker.run(IMPORT_SECONDS, os.getpid)  # The fork itself may have failed.
        except ProcessEnded as ended:
            self.end(worker)
            raise NeverBegan(f"it {ended}") from None
        return worker

    def _start_parent(self) -> None:
        if self._parent:
            self._parent.close()
        self._parent = CodeWorker.start(self._log_file)
        names = [*self.grpo.tools, *filter(None, [self.grpo.environment])]
        try:
            problem = self._parent.run(IMPORT_SECONDS, preload, names)
        except ProcessEnded as ended:
            problem = loading_failure(ended)
        if problem:
            raise InputError(f"{self.keys}: {problem}")


def describe(grpo: GrpoConfig) -> Interface:
    """Import the tools, and inspect one environment. What they print is dropped, as the run will log it later."""
    environments = Environments(grpo, Path(os.devnull))
    with closing(environments), closing(Environment(environments, 0, {}, IMPORT_SECONDS)) as probe:
        try:
            return probe.describe()
        except EpisodeFailed as error:
            raise InputError(f"{environments.keys}: {error}") from None


class Environment:
    """One episode's tools and environment. Its process starts at the first call, so an episode with none is free."""

    def __init__(self, environments: Environments, seed: int, retries: dict[str, Retries], timeout: float = 0) -> None:
        """Episodes that run together share `retries`. Without a `timeout`, the recipe's holds."""
        self._environments, self._seed, self._retries = environments, seed, retries
        self._timeout = timeout or environments.grpo.tool_timeout or environments.grpo.reward_timeout
        self._worker: CodeWorker | None = None

    def describe(self) -> Interface:
        return self._invoke("it", "describe")

    def reset(self, row: dict[str, Any]) -> str:
        with _before_any_reply():
            return self._invoke("reset", "reset", row)

    def call(self, calls: list[dict[str, Any]]) -> list[Output]:
        """Run one turn's tool calls. Any whose service failed is then repeated alone, in the calls' order."""

        def send(some: list[dict[str, Any]]) -> list[Output | CallFailure | None]:
            results = self._run(invoke, "call", some)
            if isinstance(results, CallFailure):
                raise _failed(f"the tool {', '.join(call['name'][:100] for call in some)}", results)
            return results

        self._create()
        outputs = []
        for call, result in zip(calls, send(calls), strict=True):
            first = [result] if result else send([call])
            outputs.append(self._settled(f"the tool {call['name'][:100]}", send, call, first))
        return outputs

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        return self._invoke("step", "step", reply)

    def get_reward(self) -> float | None:
        return self._invoke("get_reward", "get_reward")

    def attributes(self) -> dict[str, Any]:
        return self._invoke("reading its attributes", "attributes")

    def close(self) -> None:
        if self._worker:
            self._environments.end(self._worker)

    def _create(self) -> None:
        if not self._worker:
            environments, grpo = self._environments, self._environments.grpo
            self._worker = environments.start()
            with _before_any_reply():
                self._ask("setting it up", create, grpo.tools, grpo.environment, self._seed, environments.longest_text)

    def _invoke(self, subject: str, method: str, *args: Any) -> Any:
        self._create()
        return self._ask(subject, invoke, method, *args)

    def _ask(self, subject: str, function: Callable[..., Any], *args: Any) -> Any:
        def send(_: object) -> list[Any]:
            return [self._run(function, *args)]

        return self._settled(subject, send, None, send(None))

    def _settled(self, subject: str, send: Callable[[list[Any]], Sequence[Any]], call: Any, first: list[Any]) -> Any:
        retries = self._retries.setdefault(subject, Retries(self._environments.grpo.retry_timeout))
        [result] = retries.settle(send, [call], first)
        if isinstance(result, CallFailure):
            raise _failed(subject, result)
        return result

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        assert self._worker
        try:
            return self._worker.run(self._timeout, function, *args)
        except TimedOut:
            return CallFailure(f"took over grpo.tool_timeout, {self._timeout:g} s")
        except ProcessEnded as ended:
            return CallFailure(str(ended))


def _failed(subject: str, failure: CallFailure) -> EpisodeFailed:
    return EpisodeFailed(replace(failure, reason=f"{subject} {failure.reason}"))


@contextmanager
def _before_any_reply() -> Iterator[None]:
    """Mark a failure in this block as not the model's doing, since the model has written nothing yet."""
    try:
        yield
    except EpisodeFailed as error:
        raise EpisodeFailed(replace(error.failure, cause="elsewhere")) from None


def _free_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(list(Path("/proc/self/fd").iterdir()))


def load_rollout_prompts(config: Config, renderer: Renderer) -> Splits[Prompt]:
    """Load a run's prompts with the tools that they offer, and check those against the chat template and the rows."""
    interface = _interface(config, renderer)
    data = load_prompts(config, renderer, interface.tools if interface else None)
    _check_columns(config, interface, chain(data.train, data.eval or ()))
    return data


def load_eval_prompts(config: Config, renderer: Renderer, like: Dataset[Any] | None) -> Dataset[Prompt]:
    """Likewise load the prompts of `load_held_out_prompts`."""
    interface = _interface(config, renderer)
    load = partial(load_held_out_prompts, config, renderer, interface.tools if interface else None, like)
    prompts = load(needs_reference=False)
    if any("answer" not in prompt.columns for prompt in prompts) and reads_reference(config.for_answers().grpo):
        prompts = load(needs_reference=True)
    _check_columns(config, interface, prompts)
    return prompts


def _interface(config: Config, renderer: Renderer) -> Interface | None:
    if not config.grpo.is_interactive:
        return None
    interface, name = describe(config.grpo), config.grpo.environment
    key, rewards = ("grpo", config.grpo.reward) if config.samples else ("eval", config.eval.reward)
    if config.task != "distill" and not (rewards or interface.has_reward):
        raise InputError(f"{key}.reward: is required, as {name} has neither `step` nor `get_reward`")
    ReplyParser(renderer.template, interface.tools)
    return interface


def _check_columns(config: Config, interface: Interface | None, prompts: Iterable[Prompt]) -> None:
    if interface is None:
        return
    columns = {"prompt", *column_names(prompts)}
    if missing := sorted(interface.columns - columns):
        raise InputError(
            f"grpo.environment: `reset` of {config.grpo.environment} needs `{missing[0]}`, but it is called with the "
            f"keywords {', '.join(sorted(columns))}. Give every row that column."
        )
