"""The processes in which rewards run. Each has imported them all, and takes one job at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import LifoQueue

from lorafit.errors import InputError, RunError
from lorafit.tasks.grpo.rewards.function import Signature, describe
from lorafit.tasks.grpo.workers.process import IMPORT_SECONDS, NO_ROOM, ProcessEnded, Worker, loading_failure


class RewardPool:
    def __init__(self, names: Sequence[str], size: int, log_file: Path | None) -> None:
        self.size = size
        self._signatures: dict[str, Signature] = {}
        self._names, self._log_file = names, log_file
        self._workers: list[Worker] = []
        self._is_closed = False
        self._idle: LifoQueue[Worker | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)  # a place for a process, which starts when it is needed

    def signatures(self) -> dict[str, Signature]:
        """Starts a process, if none has started. Raises InputError for a reward that cannot be loaded."""
        with self.worker():
            return self._signatures

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        """Waits for one that is idle."""
        while True:
            worker = self._idle.get()
            try:
                worker = worker if worker and worker.alive else self._replace(worker)
                break
            except OSError as error:
                if self._workers:
                    continue  # the machine has room for no more, so this place is given up
                self._idle.put(None)
                raise RunError(NO_ROOM.format(key="grpo.reward", error=error)) from error
            except BaseException:
                self._idle.put(None)
                raise
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._is_closed = True
        for worker in list(self._workers):
            worker.close()

    def _replace(self, ended: Worker | None) -> Worker:
        if self._is_closed:
            raise RunError("The run has ended.")
        if ended:
            ended.close()
            self._workers.remove(ended)
        worker = Worker.start(self._log_file)
        self._workers.append(worker)
        for name in self._names:
            try:
                signature = worker.run(IMPORT_SECONDS, describe, name)
            except ProcessEnded as error:
                signature = loading_failure(error)
            if isinstance(signature, str):
                raise InputError(f"grpo.reward: {name} {signature}")
            self._signatures[name] = signature
        return worker
