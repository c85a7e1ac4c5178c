"""The signals that tell a run to save and stop, as the launcher hears them."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

ECHO_SECONDS = 1  # wrappers such as `timeout` and `uv run` pass on a signal that the launcher has also had directly


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, `kill`, a closed terminal unless under `nohup`, and the warnings that schedulers send before a limit."""
    others = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    return [signal.SIGINT, signal.SIGTERM, *(each for each in others if signal.getsignal(each) == signal.SIG_DFL)]


class Interrupted(Exception):
    """The job was ended by a signal, without a checkpoint."""


@dataclass
class StopSignals:
    received: int | None = None
    insisted: bool = False
    _since: float = 0.0

    @property
    def exit_status(self) -> int:
        """The shell's convention. Without a signal here, it was a rank or another node that was told to stop."""
        return 128 + (self.received or signal.SIGTERM)

    def _note(self, number: int, _: Any) -> None:
        if self.received is None:
            self.received, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
            self.insisted = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._note) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
