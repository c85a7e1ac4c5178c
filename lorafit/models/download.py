"""Fetching a model's weights from the hub, with one bar for all its files."""

import io
import logging
from typing import Any

from huggingface_hub import snapshot_download
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn
from tqdm import tqdm

log = logging.getLogger(__name__)


def download_weights(repo: str, commit: str, files: list[str]) -> None:
    log.info("Downloading %s.", repo)
    terminal = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=terminal, transient=True, disable=not terminal.is_interactive)
    task = bar.add_task("", total=None)

    class Counter(tqdm):
        """The hub makes one for the files, one for the bytes received and one for those written."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total:
                bar.update(task, total=self.total, completed=max(self.n, bar.tasks[0].completed))

    with bar:
        snapshot_download(repo, revision=commit, allow_patterns=files, tqdm_class=Counter)
