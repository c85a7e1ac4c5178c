"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal["sync", "sample", "reward", "teacher", "train"]


class Stopwatch:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.metrics = {f"{name}_s": 0.0 for name in get_args(Phase)}

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.metrics[f"{name}_s"] += time.perf_counter() - start
