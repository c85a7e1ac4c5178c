"""The signals that tell a run to save and stop, as the launcher hears them."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

ECHO_SECONDS = 1  # wrappers such as `timeout` and `uv run` pass on a signal that the launcher has also had directly


def stop_signals() -> list[signal.Signals]:
    """Lists Ctrl-C, `kill`, a closed terminal unless under `nohup`, and the warnings that schedulers send."""
    others = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    return [signal.SIGINT, signal.SIGTERM, *(each for each in others if signal.getsignal(each) == signal.SIG_DFL)]


class Interrupted(BaseException):
    """A signal ended the job."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_status = 128 + number  # the shell's convention


@dataclass
class StopSignals:
    received: int | None = None
    can_save: bool = False  # until training has begun there is nothing to save, so a signal ends the job at once
    _since: float = 0.0

    def _note(self, number: int, _: Any) -> None:
        if self.received is None:
            self.received, self._since = number, time.monotonic()
            if not self.can_save:
                raise Interrupted(self.received)
        elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
            self._since = time.monotonic()
            raise Interrupted(self.received)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can hear signals; on another, they keep the meaning that its program gives them."""
        numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
