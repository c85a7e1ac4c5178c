"""A process for each episode's tools and environment, forked from one that has imported them.

So a slow tool holds up no other episode, and a hang or a crash costs only its own.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lorafit.config.grpo import GrpoConfig
from lorafit.errors import InputError
from lorafit.tasks.grpo.episodes.hosted import Failed, Interface, create, invoke, preload
from lorafit.tasks.grpo.workers.process import IMPORT_SECONDS, ProcessEnded, TimedOut, Worker, loading_failure


class EpisodeFailed(Exception):
    """The episode is left out."""


class Environments:
    def __init__(self, grpo: GrpoConfig, log_file: Path | None = None) -> None:
        self.grpo, self._log_file = grpo, log_file
        self.keys = " and ".join(f"grpo.{key}" for key in ("tools", "environment") if getattr(grpo, key))
        self._parent: Worker | None = None
        self._lock, self._is_closed = threading.Lock(), False

    @contextmanager
    def open(self, seed: int, timeout: float | None = None) -> Iterator["Environment"]:
        environment = Environment(self, seed, timeout or self.grpo.tool_timeout or self.grpo.reward_timeout)
        with closing(environment):
            yield environment

    def fork(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise EpisodeFailed("the run has ended")
            if not (self._parent and self._parent.alive):
                self._start()
            assert self._parent
            return self._parent.fork()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._parent:
                self._parent.close()

    def _start(self) -> None:
        if self._parent:
            self._parent.close()
        self._parent = Worker.start(self._log_file)
        names = [*self.grpo.tools, *filter(None, [self.grpo.environment])]
        try:
            failed = self._parent.run(IMPORT_SECONDS, preload, names)
        except ProcessEnded as ended:
            failed = Failed(loading_failure(ended))
        if failed:
            raise InputError(f"{self.keys}: {failed.reason}")


def describe(grpo: GrpoConfig) -> Interface:
    """Imports the tools, and makes one environment to look at. What they print meanwhile, the run's log will have."""
    with closing(Environments(grpo, Path(os.devnull))) as environments, environments.open(0, IMPORT_SECONDS) as probe:
        try:
            return probe.describe()
        except EpisodeFailed as error:
            raise InputError(f"{environments.keys}: {error}") from None


class Environment:
    """One episode's. Its process starts with the first call, so an episode that makes none costs nothing."""

    def __init__(self, environments: Environments, seed: int, timeout: float) -> None:
        self._environments, self._seed, self._timeout = environments, seed, timeout
        self._worker: Worker | None = None

    def describe(self) -> Interface:
        return self._invoke("it", "describe")

    def reset(self, row: dict[str, Any]) -> str:
        return self._invoke("reset", "reset", row)

    def call(self, calls: list[dict[str, Any]]) -> list[tuple[str, bool]]:
        return self._invoke(f"the tool {', '.join(call['name'][:100] for call in calls)}", "call", calls)

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        return self._invoke("step", "step", reply)

    def get_reward(self) -> float | None:
        return self._invoke("get_reward", "get_reward")

    def attributes(self) -> dict[str, Any]:
        return self._invoke("reading its attributes", "attributes")

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _invoke(self, subject: str, method: str, *args: Any) -> Any:
        if not self._worker:
            grpo, self._worker = self._environments.grpo, self._environments.fork()
            self._run("setting it up", create, grpo.tools, grpo.environment, self._seed)
        return self._run(subject, invoke, method, *args)

    def _run(self, subject: str, function: Callable[..., Any], *args: Any) -> Any:
        assert self._worker
        try:
            result = self._worker.run(self._timeout, function, *args)
        except TimedOut:
            result = Failed(f"took over grpo.tool_timeout, {self._timeout:g} s")
        except ProcessEnded as ended:
            result = Failed(str(ended))
        if isinstance(result, Failed):
            raise EpisodeFailed(f"{subject} {result.reason}")
        return result
